"""The Python API, which holds all orchestration. `Library` delegates to one module for each job."""

import logging

# Without a handler, `logging` would print warnings to stderr in an application that has not configured it.
logging.getLogger("scenetag").addHandler(logging.NullHandler())
