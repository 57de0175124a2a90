"""Records the I/O errors of a pending file that occurred while its file system was readable."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("ALTER TABLE ledger.files ADD io_error_times timestamptz[]")
