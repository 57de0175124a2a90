"""Sample rows for each schema revision, and the check that an upgrade preserves them."""

import hashlib

from alembic import command
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from scenetag.pipeline.db.inspection import open_unchecked_database
from scenetag.pipeline.db.migration import build_alembic_config

REVISIONS = [script.revision for script in ScriptDirectory.from_config(build_alembic_config(None)).walk_revisions()]

# Rows for the tables that each revision adds.
ROWS = {
    "0001": r"""
        INSERT INTO ledger.sources (uri, endpoint, models) VALUES ('s3://b/', 'http://s3', '{scenes,objects,search}');
        INSERT INTO ledger.versions (model, version, is_current)
            VALUES ('scenes', 'v1', true), ('search', 'v0', false), ('search', 'v1', true), ('objects', 'v1', true);
        INSERT INTO ledger.contents (sha256, width, height, taken_local, latitude, longitude, camera, versions)
            SELECT md5(n::text), 4, 3, '2020-01-02', -1.5, 2.5, 'é', '{"scenes":"v1","search":"v1","objects":"v1"}'
            FROM generate_series(1, 3) n;
        UPDATE ledger.contents SET scenes_derived_by = 'head+mapping' WHERE id = 1;
        INSERT INTO ledger.files (uri, marker, size, status, error, content_id) VALUES
            ('s3://b/猫 \ ''.jpg', 'm', 1, 'tagged', NULL, 1), ('s3://b/copy.jpg', 'm', 1, 'tagged', NULL, 1),
            ('s3://b/redone.jpg', 'm', 1, 'pending', NULL, 2), ('s3://b/gone.jpg', 'm', 1, 'deleted', NULL, 3),
            ('s3://b/bad.jpg', 'm', 0, 'failed', 'empty', NULL), ('s3://b/cold.jpg', 'm', 1, 'archived', 'cold', NULL),
            ('s3://b/README', 'm', 1, 'not a photo', NULL, NULL);
        INSERT INTO ledger.embeddings (content_id, model, version, embedding)
            SELECT id, model, 'v1', l2_normalize((id::real || array_fill(0.1::real, ARRAY[size - 1]))::vector)
            FROM ledger.contents, (VALUES ('scenes', 2048), ('search', 768)) AS sizes (model, size);
        INSERT INTO ledger.scenes (content_id, rank, category, score) SELECT id, 1, 'beach', 0.7 FROM ledger.contents;
        INSERT INTO ledger.tags (content_id, kind, tag, score) SELECT id, 'object', 'dog', 0.9 FROM ledger.contents;
        INSERT INTO ledger.tag_groups (content_id, kind, tag, score)
            SELECT id, 'object', 'animal', 0.9 FROM ledger.contents;
        INSERT INTO ledger.detections (content_id, rank, label, votes, score, x0, y0, x1, y1)
            SELECT id, 1, 'dog', 7, 0.9, 0.1, 0.2, 0.3, 0.4 FROM ledger.contents;
        INSERT INTO ledger.scene_mapping (category, tag) VALUES ('beach', 'seaside');
        INSERT INTO ledger.workers (name, device, alive_until) VALUES ('1@host', 'cpu', now())""",
    "0002": """
        INSERT INTO ledger.taught_tags (tag) VALUES ('rex');
        INSERT INTO ledger.taught_examples (tag, content_id) VALUES ('rex', 1);
        INSERT INTO ledger.taught_rules (tag, version, vector, shift, threshold, slope)
            SELECT 'rex', version, embedding, 0, 0.9, 10 FROM ledger.embeddings
            WHERE content_id = 1 AND model = 'search'""",
    "0004": "INSERT INTO ledger.reported_failures SELECT id, finished_at FROM ledger.files WHERE status = 'failed'",
    "0006": """
        INSERT INTO ledger.tag_mapping VALUES ('tv', 'television'), ('selfie', NULL);
        INSERT INTO ledger.vocabularies VALUES ('keyword', 'v1');
        INSERT INTO ledger.vocabulary_tags
            VALUES ('keyword', 'animal', '{}', '{}'), ('keyword', 'dog', '{animal}', '{doggy}')""",
}


def populate_database(settings, revision, *statements):
    """Migrates an empty database to `revision`, inserts `ROWS`, runs `statements` and returns all rows."""
    with open_unchecked_database(settings, allow_new=True) as database, database.open_transaction() as connection:
        connection.execute(text("CREATE EXTENSION vector"))
        for step in sorted(step for step in REVISIONS if step <= revision):
            command.upgrade(build_alembic_config(connection), step)
            if step in ROWS:
                connection.connection.cursor().execute(ROWS[step])
        for statement in statements:
            connection.execute(text(statement))
    return read_all_rows(settings)


def read_all_rows(settings):
    """The rows of every table and view, by relation and column."""
    rows = {}
    with open_unchecked_database(settings) as database, database.open_transaction() as connection:
        inspector = inspect(connection)
        relations = [f"ledger.{name}" for name in inspector.get_table_names("ledger")] + inspector.get_view_names()
        for name in relations:
            rows[name] = connection.scalars(text(f"SELECT to_jsonb(r) FROM {name} r")).all()
    return rows


def convert_row(row):
    """The expected form of `row` at the current revision."""
    converted = dict(row)
    if "scenes_derived_by" in converted:  # Revision 0003.
        fingerprint = converted.pop("scenes_derived_by")
        converted["derivations"] = {"scene head": fingerprint} if fingerprint else {}
    if converted.keys() == {"tag", "content_id"}:  # Revision 0005.
        converted["example"] = converted["sha256"] = hashlib.md5(str(converted.pop("content_id")).encode()).hexdigest()
    return converted


def assert_rows_preserved(before, after):
    assert len(before["photos"]) == 6
    for relation, original_rows in before.items():
        rows = [convert_row(row) for row in original_rows]
        preserved_rows = [{column: row[column] for column in rows[0]} for row in after[relation]] if rows else []
        if relation == "ledger.public_relations":  # Each migration adds the views that it creates.
            preserved_rows = [row for row in preserved_rows if row in rows]
        assert sorted(preserved_rows, key=repr) == sorted(rows, key=repr), relation
