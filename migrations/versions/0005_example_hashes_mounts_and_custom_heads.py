"""Makes taught examples independent of stored results, and records replaced contents, mounts and custom heads."""

from alembic import op

revision = "0005"
down_revision = "0004"

EXAMPLES = """
-- An example has a row for the bytes that were taught (generation 0), and one for each edited version of them.
ALTER TABLE ledger.taught_examples ADD example text, ADD sha256 text, ADD generation integer NOT NULL DEFAULT 0;
UPDATE ledger.taught_examples t SET example = c.sha256, sha256 = c.sha256
FROM ledger.contents c WHERE c.id = t.content_id;
ALTER TABLE ledger.taught_examples DROP content_id;
ALTER TABLE ledger.taught_examples ADD PRIMARY KEY (tag, example, sha256);
CREATE INDEX ix_ledger_taught_examples_sha256 ON ledger.taught_examples (sha256);

-- An example whose metadata has already been edited is recognized by its pixels.
WITH edited AS MATERIALIZED (
    SELECT t.tag, c.sha256, c.width, c.height, e.version, e.embedding FROM ledger.taught_examples t
    JOIN ledger.contents c USING (sha256) JOIN ledger.embeddings e ON e.content_id = c.id AND e.model = 'search'
    WHERE NOT EXISTS (SELECT FROM ledger.files WHERE content_id = c.id))
INSERT INTO ledger.taught_examples (tag, example, sha256, generation)
SELECT edited.tag, edited.sha256, c.sha256, 1 FROM edited JOIN ledger.contents c USING (width, height)
JOIN ledger.embeddings e ON e.content_id = c.id AND e.model = 'search' AND e.version = edited.version
WHERE c.sha256 <> edited.sha256 AND CASE WHEN vector_dims(e.embedding) = vector_dims(edited.embedding)
    THEN e.embedding <=> edited.embedding < 0.001 END;
"""

REPLACED_CONTENTS = """
-- The contents that a file had earlier. `file_id` is 0 if the file is unknown.
CREATE TABLE ledger.replaced_contents (
    content_id bigint REFERENCES ledger.contents ON DELETE CASCADE,
    file_id bigint,
    PRIMARY KEY (content_id, file_id)
);
INSERT INTO ledger.replaced_contents
SELECT id, 0 FROM ledger.contents c WHERE NOT EXISTS (SELECT FROM ledger.files WHERE content_id = c.id);

CREATE FUNCTION ledger.record_replaced_content() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger.replaced_contents VALUES (old.content_id, old.id) ON CONFLICT DO NOTHING;
    INSERT INTO ledger.taught_examples (tag, example, sha256, generation)
    SELECT t.tag, t.example, (SELECT sha256 FROM ledger.contents WHERE id = new.content_id), t.generation + 1
    FROM ledger.contents c JOIN ledger.taught_examples t USING (sha256)
    WHERE c.id = old.content_id AND new.content_id IS NOT NULL ORDER BY 1, 2
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER content_replaced AFTER UPDATE OF content_id ON ledger.files FOR EACH ROW
WHEN (old.content_id IS NOT NULL AND old.content_id IS DISTINCT FROM new.content_id)
EXECUTE FUNCTION ledger.record_replaced_content();
"""

SOURCES = """
CREATE TABLE ledger.mounts (uri text COLLATE "C" PRIMARY KEY, filesystem text NOT NULL, last_file_id bigint NOT NULL);
CREATE TABLE ledger.relocations (old_uri text COLLATE "C" PRIMARY KEY, new_uri text COLLATE "C" NOT NULL);
"""

# The hashes are those of the heads that shipped before this revision.
CUSTOM_HEADS = """
-- The settings that selected a custom head for this version.
ALTER TABLE ledger.versions ADD custom_settings text[] NOT NULL DEFAULT '{}';
UPDATE ledger.versions SET custom_settings = ARRAY[substring(version FROM '(scenes|objects)-head-') || '_model']
WHERE version ~ '(scenes|objects)-head-'
    AND version !~ '-head-(8dcab6a8d6d0|2b155953333f|eea656a0a396|370bf90d0f51|42d6d3724518|067aec2fffb3)';
"""


def upgrade() -> None:
    for statements in (EXAMPLES, REPLACED_CONTENTS, SOURCES, CUSTOM_HEADS):
        op.execute(statements)
