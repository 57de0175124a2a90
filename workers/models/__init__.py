"""The models. They import no database, queue or storage code."""
