"""The keyword vocabulary, renamed and disabled tags, and the stored tag counts."""

from alembic import op

revision = "0006"
down_revision = "0005"

VOCABULARY = """
-- `new_tag` is NULL for a disabled tag.
CREATE TABLE ledger.tag_mapping (tag text PRIMARY KEY, new_tag text);

-- Each kind's vocabulary, with the tag mapping applied.
CREATE TABLE ledger.vocabularies (kind text PRIMARY KEY, fingerprint text NOT NULL);
CREATE TABLE ledger.vocabulary_tags (
    kind text REFERENCES ledger.vocabularies ON DELETE CASCADE,
    tag text,
    parents text[] NOT NULL,  -- the primary parent first
    synonyms text[] NOT NULL,
    PRIMARY KEY (kind, tag)
);

CREATE VIEW public.vocabulary AS
SELECT DISTINCT tag, parent FROM ledger.vocabulary_tags LEFT JOIN LATERAL unnest(parents) parent ON true;
COMMENT ON VIEW public.vocabulary IS 'One row for each keyword and parent, whether or not a photo has the keyword.';
COMMENT ON COLUMN public.vocabulary.tag IS 'A keyword, as in tags.';
COMMENT ON COLUMN public.vocabulary.parent IS 'A more general keyword; NULL for a tag with no parent.';

CREATE VIEW public.tag_synonyms AS
SELECT synonym, tag FROM ledger.vocabulary_tags, unnest(synonyms) synonym
UNION SELECT tag, new_tag FROM ledger.tag_mapping WHERE new_tag IS NOT NULL;
COMMENT ON VIEW public.tag_synonyms IS 'One row for each other name of a tag.';
COMMENT ON COLUMN public.tag_synonyms.synonym IS 'A synonym of a keyword, or the original name of a renamed tag.';
COMMENT ON COLUMN public.tag_synonyms.tag IS 'The name in tags.';

CREATE VIEW public.distinct_tags AS
SELECT f.id AS photo_id, f.uri, r.kind, r.tag, r.score FROM ledger.files f JOIN ledger.tags r USING (content_id)
WHERE f.status <> 'deleted' AND NOT EXISTS (
    SELECT FROM ledger.tags better WHERE (better.content_id, better.tag) = (r.content_id, r.tag)
        AND (better.score, better.kind) > (r.score, r.kind));
COMMENT ON VIEW public.distinct_tags IS 'One row for each photo and tag: the row of tags with the highest score.';
COMMENT ON COLUMN public.distinct_tags.photo_id IS 'The photo''s id in photos.';
COMMENT ON COLUMN public.distinct_tags.uri IS 's3://bucket/key, or the file''s absolute path.';
COMMENT ON COLUMN public.distinct_tags.kind IS 'The kind with the highest score.';
COMMENT ON COLUMN public.distinct_tags.tag IS 'As in tags.';
COMMENT ON COLUMN public.distinct_tags.score IS '0 to 1: the highest score among the tag''s kinds.';

COMMENT ON VIEW public.tags IS
    'One row for each photo, kind and tag. A tag may have several kinds; distinct_tags lists it once.';
COMMENT ON COLUMN public.tags.kind IS 'scene, object, keyword or custom. Later releases may add kinds.';
COMMENT ON COLUMN public.tags.tag IS
    'A Scene-mapped word, an object''s label, a keyword or one of its ancestors in vocabulary, or a taught name.';
COMMENT ON COLUMN public.tags.score IS
    '0 to 1: a scene''s categories added up, the chance that an object or keyword is right, or 0.5 and up if taught.';

-- With 20 tags a photo, the primary key took more space than the rows. This index is deduplicated to a sixth of that.
-- Writers replace a content's rows while they lock it, which keeps (content_id, kind, tag) unique.
ALTER TABLE ledger.tags DROP CONSTRAINT tags_pkey, REPLICA IDENTITY FULL;
CREATE INDEX tags_by_content ON ledger.tags (content_id);

-- The 1,000 most frequent of about 4,000 tags. A sample underestimates the contents, whose rows are adjacent.
ALTER TABLE ledger.tags ALTER tag SET STATISTICS 1000, ALTER content_id SET (n_distinct = -0.05);
-- The few names that normalization may change, so that a search need not list every tag to match letter case.
CREATE INDEX tags_with_irregular_names ON ledger.tags (tag) WHERE coalesce(tag !~ '^[a-z0-9-]+( [a-z0-9-]+)*$', false);
"""

# `pipeline.search.tag_counts` describes the method.
TAG_COUNTS = """
-- For each block of 1,024 content ids. Block -1 is the sum of the others.
CREATE TABLE ledger.tag_counts (block integer PRIMARY KEY, counts json NOT NULL);
-- No two transactions insert the same key, so writers never wait for each other.
CREATE TABLE ledger.stale_tag_counts (
    block integer,
    transaction_id bigint DEFAULT txid_current(),
    PRIMARY KEY (block, transaction_id)
);
INSERT INTO ledger.stale_tag_counts SELECT DISTINCT id / 1024 FROM ledger.contents;

CREATE FUNCTION ledger.invalidate_counts_of_tags() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger.stale_tag_counts SELECT DISTINCT content_id / 1024 FROM changed ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE FUNCTION ledger.invalidate_counts_of_file() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger.stale_tag_counts SELECT id / 1024 FROM (VALUES (OLD.content_id), (NEW.content_id)) changed (id)
    WHERE id IS NOT NULL ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER counts_on_insert AFTER INSERT ON ledger.files FOR EACH ROW
WHEN (NEW.content_id IS NOT NULL) EXECUTE FUNCTION ledger.invalidate_counts_of_file();
CREATE TRIGGER counts_on_delete AFTER DELETE ON ledger.files FOR EACH ROW
WHEN (OLD.content_id IS NOT NULL) EXECUTE FUNCTION ledger.invalidate_counts_of_file();
CREATE TRIGGER counts_on_update AFTER UPDATE OF content_id, status ON ledger.files FOR EACH ROW
WHEN (OLD.content_id IS DISTINCT FROM NEW.content_id
    OR (OLD.status IN ('deleted', 'not a photo')) <> (NEW.status IN ('deleted', 'not a photo')))
EXECUTE FUNCTION ledger.invalidate_counts_of_file();
"""

TAG_TRIGGER = """
CREATE TRIGGER counts_on_{event}_{rows} AFTER {event} ON ledger.{table} REFERENCING {rows} TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION ledger.invalidate_counts_of_tags()"""


def upgrade() -> None:
    op.execute(VOCABULARY)
    op.execute(TAG_COUNTS)
    for table in ("tags", "tag_groups"):
        for event, rows in (("insert", "new"), ("update", "old"), ("update", "new"), ("delete", "old")):
            op.execute(TAG_TRIGGER.format(table=table, event=event, rows=rows))
