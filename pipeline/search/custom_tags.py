"""Custom tags. A trigger on the embeddings table applies them to photos that are tagged later."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.errors import InvalidQueryError, ScenetagError
from scenetag.pipeline.ledger.versions import get_current_versions
from scenetag.pipeline.search.ranking import Rows
from scenetag.pipeline.search.selection import IN_LIBRARY
from scenetag.pipeline.search.vectors import build_missing_embedding_error, find_photo_id
from scenetag.pipeline.tags.names import normalize_tag_name

MAX_NAME_CHARACTERS = 64
MAX_EXAMPLES = 1_000
BEST_MATCH_COUNT, BORDERLINE_COUNT = 8, 4

_HAS_PHOTO = f"EXISTS (SELECT FROM ledger.files f WHERE f.content_id = c.id AND {IN_LIBRARY})"


@dataclass(frozen=True)
class CustomTagDefinition:
    """The user's input, which is independent of the embedding version."""

    tag: str
    text: str | None = None
    # Content ids.
    examples: Sequence[int] = ()
    threshold: float | None = None


@dataclass(frozen=True)
class CustomTagRule:
    """A definition fitted to one embedding version: similarity = embedding . `vector` + `shift`."""

    version: str
    vector: str
    shift: float
    threshold: float
    # How quickly the tag's score rises from 0.5 above the threshold.
    slope: float


def validate_tag_name(name: str) -> str:
    if not (0 < len(name.strip()) <= MAX_NAME_CHARACTERS and name.isprintable()) or "|" in name:
        raise InvalidQueryError(f"A tag's name has 1 to {MAX_NAME_CHARACTERS} printable characters, and no |.")
    return name.strip()


def require_version(database: Database, version: str) -> None:
    """Raises unless `version` is the library's current `search` version, since its rules would match nothing."""
    with database.open_transaction() as connection:
        current = get_current_versions(connection).get("search", version)
    if current != version:
        raise ScenetagError(
            f"The library's search embeddings are from {current}, and this scenetag has {version}. "
            "Run `scenetag backfill` with the newer release."
        )


def find_example_contents(database: Database, photos: Sequence[Sequence[str]], version: str) -> list[int]:
    """Returns the examples' content ids. `photos` holds the candidate URIs of each example."""
    if len(photos) > MAX_EXAMPLES:
        raise InvalidQueryError(f"A tag takes at most {MAX_EXAMPLES:,} examples.")
    query = text("""
        SELECT content_id FROM ledger.files f JOIN ledger.embeddings e USING (content_id)
        WHERE f.id = :id AND model = 'search' AND version = :version""")
    contents = set()
    with database.open_transaction() as connection:
        for candidate_uris in photos:
            if (photo_id := find_photo_id(connection, candidate_uris)) is None:
                raise ScenetagError(f"No photo is known as {candidate_uris[0]}. An example must be in the library.")
            if (content_id := connection.scalar(query, {"id": photo_id, "version": version})) is None:
                raise build_missing_embedding_error(candidate_uris[0])
            contents.add(content_id)
    return sorted(contents)


def average_example_embeddings(database: Database, definition: CustomTagDefinition, version: str) -> list[float] | None:
    """Returns None until the examples have embeddings of `version`."""
    query = text("""
        SELECT (avg(embedding) FILTER (WHERE version = :version))::text FROM ledger.embeddings e
        WHERE model = 'search' AND content_id = ANY(:ids)
        HAVING NOT bool_or(version <> :version AND EXISTS (
            SELECT FROM ledger.files f WHERE f.content_id = e.content_id AND status = 'pending'))""")
    with database.open_transaction() as connection:
        mean = connection.scalar(query, {"ids": list(definition.examples), "version": version})
    return json.loads(mean) if mean else None


def preview_rule(database: Database, rule: CustomTagRule) -> dict[str, Any]:
    """Returns the rule's match count, its best and weakest matches, and the best photos below its threshold."""
    query = text(f"""
        WITH scored AS MATERIALIZED (
            SELECT f.uri, :shift - (embedding <#> CAST(:vector AS vector)) AS similarity
            FROM ledger.files f JOIN ledger.embeddings e USING (content_id)
            WHERE model = 'search' AND version = :version AND {IN_LIBRARY}),
        best AS (
            SELECT * FROM scored WHERE similarity >= :threshold ORDER BY similarity DESC, uri LIMIT {BEST_MATCH_COUNT}),
        weakest AS (
            SELECT * FROM scored WHERE similarity >= :threshold AND uri NOT IN (SELECT uri FROM best)
            ORDER BY similarity, uri LIMIT {BORDERLINE_COUNT}),
        missed AS (
            SELECT * FROM scored WHERE similarity < :threshold ORDER BY similarity DESC, uri LIMIT {BORDERLINE_COUNT})
        SELECT (SELECT count(*) FROM scored WHERE similarity >= :threshold) AS photos,
            (SELECT coalesce(json_agg(best ORDER BY similarity DESC), '[]') FROM best) AS best,
            (SELECT coalesce(json_agg(weakest ORDER BY similarity DESC), '[]') FROM weakest) AS weakest,
            (SELECT coalesce(json_agg(missed ORDER BY similarity DESC), '[]') FROM missed) AS missed""")
    with database.open_transaction() as connection:
        return dict(connection.execute(query, asdict(rule)).mappings().one())


def store_custom_tag(database: Database, definition: CustomTagDefinition, rule: CustomTagRule) -> None:
    """Replaces any definition of the same name and applies `rule` to the library, in one transaction."""
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)  # A batch stored meanwhile would be seen neither by its trigger nor here.
        _delete_tag(connection, definition.tag)
        connection.execute(
            text("""
                INSERT INTO ledger.taught_tags VALUES (:tag, :text, :threshold);
                INSERT INTO ledger.taught_examples (tag, example, sha256)
                SELECT :tag, sha256, sha256 FROM ledger.contents WHERE id = ANY(:examples)"""),
            {**asdict(definition), "examples": list(definition.examples)},
        )
        _apply_rule(connection, definition.tag, rule)


def store_rule_version(database: Database, definition: CustomTagDefinition, rule: CustomTagRule) -> None:
    """Adds the rule for a new embedding version, unless the definition changed or got one concurrently."""
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)
        if definition in list_definitions_without_rule(connection, rule.version):
            _apply_rule(connection, definition.tag, rule)


def _apply_rule(connection: Connection, tag: str, rule: CustomTagRule) -> None:
    connection.execute(
        text("""
            INSERT INTO ledger.taught_rules VALUES (:tag, :version, :vector, :shift, :threshold, :slope);
            DELETE FROM ledger.tags t USING ledger.embeddings e
            WHERE kind = 'custom' AND tag = :tag
                AND e.content_id = t.content_id AND model = 'search' AND version = :version;
            INSERT INTO ledger.tags (content_id, kind, tag, score)
            SELECT content_id, 'custom', tag, ledger.taught_score(embedding, r)
            FROM ledger.embeddings JOIN ledger.taught_rules r USING (version)
            WHERE model = 'search' AND tag = :tag AND version = :version
                AND ledger.taught_score(embedding, r) IS NOT NULL"""),
        {"tag": tag, **asdict(rule)},
    )


def list_definitions_without_rule(connection: Connection, version: str) -> list[CustomTagDefinition]:
    """Each example is represented by its least edited version that a photo of the library still has."""
    query = text(f"""
        SELECT tag, text, ARRAY(
            SELECT DISTINCT ON (example) c.id FROM ledger.taught_examples x JOIN ledger.contents c USING (sha256)
            WHERE x.tag = t.tag ORDER BY example, {_HAS_PHOTO} DESC, generation, c.id), threshold
        FROM ledger.taught_tags t
        WHERE NOT EXISTS (SELECT FROM ledger.taught_rules WHERE tag = t.tag AND version = :version) ORDER BY tag""")
    return [CustomTagDefinition(*row) for row in connection.execute(query, {"version": version})]


def describe_tags_without_examples(database: Database, *, only_outdated: bool) -> list[str]:
    """Returns a message for each tag that cannot be fitted to another version of the model `search`.

    `only_outdated` selects those that already lack a rule for the current version.
    """
    query = text("""
        WITH current AS (SELECT version FROM ledger.versions WHERE model = 'search' AND is_current)
        SELECT tag, EXISTS (SELECT FROM ledger.taught_rules JOIN current USING (version) WHERE tag = t.tag)
        FROM ledger.taught_tags t WHERE text IS NULL AND NOT EXISTS (
            SELECT FROM ledger.taught_examples x JOIN ledger.contents c USING (sha256)
            JOIN ledger.files f ON f.content_id = c.id JOIN ledger.sources s ON starts_with(f.uri, s.uri)
            WHERE x.tag = t.tag AND f.status IN ('tagged', 'pending') AND 'search' = ANY(s.models))
        ORDER BY tag""")
    with database.open_transaction() as connection:
        rows = connection.execute(query).all()
    return [
        f"The taught tag {tag!r} has no example left in a source with the model `search`, so it "
        f"{'will gain no photos after that model changes' if has_rule else 'gains no photos'}. "
        "Restore an example, teach the tag again, or remove it with `scenetag teach --remove`."
        for tag, has_rule in rows
        if not (has_rule and only_outdated)
    ]


def list_custom_tags(database: Database) -> Rows:
    """`current` is false while a tag has no rule for the current embeddings, and so gains no photos."""
    query = text("""
        SELECT t.tag, (SELECT count(*) FROM public.tags WHERE kind = 'custom' AND tag = t.tag) AS photos, text,
            (SELECT count(DISTINCT example) FROM ledger.taught_examples WHERE tag = t.tag) AS examples,
            r.threshold, r.tag IS NOT NULL AS current
        FROM ledger.taught_tags t LEFT JOIN ledger.taught_rules r ON r.tag = t.tag
            AND r.version = (SELECT version FROM ledger.versions WHERE model = 'search' AND is_current)
        ORDER BY t.tag""")
    with database.open_transaction() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]


def remove_custom_tag(database: Database, tag: str) -> None:
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)
        if not _delete_tag(connection, tag):
            raise ScenetagError(f"No tag was taught as {tag!r}. `scenetag teach --list` lists them.")


def _delete_tag(connection: Connection, tag: str) -> bool:
    """Matches `tag` case-insensitively, as search does. Returns whether a tag was deleted."""
    stored = connection.scalars(text("SELECT tag FROM ledger.taught_tags"))
    names = [name for name in stored if normalize_tag_name(name) == normalize_tag_name(tag)]
    connection.execute(
        text("""
            DELETE FROM ledger.tags WHERE kind = 'custom' AND tag = ANY(:names);
            DELETE FROM ledger.taught_tags WHERE tag = ANY(:names)"""),
        {"names": names},
    )
    return bool(names)
