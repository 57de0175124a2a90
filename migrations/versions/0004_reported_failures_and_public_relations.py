"""Records which failures have been reported, and which relations outside the schema `ledger` are scenetag's."""

from alembic import op

revision = "0004"
down_revision = "0003"

STATEMENTS = """
CREATE TABLE ledger.reported_failures (
    file_id bigint PRIMARY KEY REFERENCES ledger.files ON DELETE CASCADE,
    finished_at timestamptz
);
-- The next backfill reports only the photos that have failed since the last scan.
INSERT INTO ledger.reported_failures
SELECT id, finished_at FROM ledger.files f WHERE status = 'failed'
    AND EXISTS (SELECT FROM ledger.sources s WHERE starts_with(f.uri, s.uri) AND f.finished_at < s.scanned_at);

-- `scenetag.pipeline.db.privileges` adds the relations that later migrations create.
CREATE TABLE ledger.public_relations (name text PRIMARY KEY);
INSERT INTO ledger.public_relations
SELECT 'public.' || unnest(
    ARRAY['photos', 'tags', 'tag_groups', 'scenes', 'detections', 'embeddings', 'scenetag_revision']);
"""


def upgrade() -> None:
    op.execute(STATEMENTS)
