"""The ledger's tables. Users read the views, which the migrations define."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pgvector.sqlalchemy import VECTOR
from sqlalchemy import (
    JSON,
    REAL,
    BigInteger,
    Boolean,
    Column,
    Connection,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    MetaData,
    SmallInteger,
    Table,
    Text,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

metadata = MetaData(schema="ledger")

Timestamp = DateTime(timezone=True)
# Byte order makes a source's photos one range of the index.
Uri = Text(collation="C")


def _define_required_column(name: str, column_type: Any, default: str | None = None) -> Column[Any]:
    return Column(name, column_type, nullable=False, server_default=text(default) if default else None)


def _define_result_table(name: str, *columns: Column[Any]) -> Table:
    content: Column[int] = Column("content_id", ForeignKey("contents.id", ondelete="CASCADE"), primary_key=True)
    return Table(name, metadata, content, *columns)


def _define_taught_tag_table(name: str, *columns: Column[Any]) -> Table:
    tag: Column[str] = Column("tag", ForeignKey("taught_tags.tag", ondelete="CASCADE"), primary_key=True)
    return Table(name, metadata, tag, *columns)


sources = Table(
    "sources",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("uri", Uri, nullable=False, unique=True),
    Column("endpoint", Text),
    _define_required_column("models", ARRAY(Text)),
    _define_required_column("queued", Boolean, "false"),
    _define_required_column("scan_wanted", Boolean, "true"),
    Column("scanned_at", Timestamp),
)

contents = Table(
    "contents",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("sha256", Text, nullable=False, unique=True),
    _define_required_column("width", Integer),
    _define_required_column("height", Integer),
    Column("taken_local", DateTime),
    Column("taken_at", Timestamp),
    Column("latitude", Double),
    Column("longitude", Double),
    Column("camera", Text),
    _define_required_column("versions", JSONB),
    _define_required_column("derivations", JSONB, "'{}'"),
)

files = Table(
    "files",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("uri", Uri, nullable=False, unique=True),
    _define_required_column("marker", Text),
    _define_required_column("size", BigInteger),
    _define_required_column("status", Text, "'pending'"),
    Column("error", Text),
    Column("content_id", ForeignKey("contents.id"), index=True),
    _define_required_column("redo", Boolean, "false"),
    _define_required_column("attempts", SmallInteger, "0"),
    Column("lease", Uuid),
    _define_required_column("lease_until", Timestamp, "'-infinity'"),
    _define_required_column("queued_at", Timestamp, "'-infinity'"),
    _define_required_column("listed_at", Timestamp, "now()"),
    Column("finished_at", Timestamp),
    Column("io_error_times", ARRAY(Timestamp)),
    Index("files_pending", "redo", "uri", postgresql_where=text("status = 'pending'")),
    Index("files_attempted", "uri", postgresql_where=text("status = 'pending' AND attempts > 0")),
)

# The contents that a file had earlier, until they are pruned. `file_id` is 0 if the file is unknown.
replaced_contents = _define_result_table("replaced_contents", Column("file_id", BigInteger, primary_key=True))

mounts = Table(
    "mounts",
    metadata,
    Column("uri", Uri, primary_key=True),
    _define_required_column("filesystem", Text),
    _define_required_column("last_file_id", BigInteger),
)

relocations = Table(
    "relocations", metadata, Column("old_uri", Uri, primary_key=True), _define_required_column("new_uri", Uri)
)

embeddings = _define_result_table(
    "embeddings",
    Column("model", Text, primary_key=True),
    _define_required_column("version", Text),
    _define_required_column("embedding", VECTOR()),
)
scenes = _define_result_table(
    "scenes",
    Column("rank", SmallInteger, primary_key=True),
    _define_required_column("category", Text),
    _define_required_column("score", REAL),
)
# No primary key, which would be larger than the table. A writer must lock the content, and replace its rows.
tags = Table(
    "tags",
    metadata,
    Column("content_id", ForeignKey("contents.id", ondelete="CASCADE"), nullable=False),
    _define_required_column("kind", Text),
    _define_required_column("tag", Text),
    _define_required_column("score", REAL),
    Index("tags_by_content", "content_id"),
)
Index("tags_by_tag", tags.c.tag, tags.c.score)
# SQL: normalization may change `tag`. With `coalesce`, the planner does not test each name in its statistics.
HAS_IRREGULAR_NAME = "coalesce(tag !~ '^[a-z0-9-]+( [a-z0-9-]+)*$', false)"
Index("tags_with_irregular_names", tags.c.tag, postgresql_where=text(HAS_IRREGULAR_NAME))
tag_groups = _define_result_table(
    "tag_groups",
    Column("kind", Text, primary_key=True),
    Column("tag", Text, primary_key=True),
    _define_required_column("score", REAL),
)
Index("tag_groups_by_tag", tag_groups.c.tag, tag_groups.c.score)
detections = _define_result_table(
    "detections",
    Column("rank", SmallInteger, primary_key=True),
    _define_required_column("label", Text),
    _define_required_column("votes", SmallInteger),
    *(_define_required_column(name, REAL) for name in ("score", "x0", "y0", "x1", "y1")),
)
Index("detections_by_label", detections.c.label, detections.c.score)

versions = Table(
    "versions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    _define_required_column("is_current", Boolean),
    _define_required_column("custom_settings", ARRAY(Text), "'{}'"),
)

scene_mapping = Table(
    "scene_mapping", metadata, Column("category", Text, primary_key=True), _define_required_column("tag", Text)
)

tag_mapping = Table("tag_mapping", metadata, Column("tag", Text, primary_key=True), Column("new_tag", Text))

vocabularies = Table(
    "vocabularies", metadata, Column("kind", Text, primary_key=True), _define_required_column("fingerprint", Text)
)
vocabulary_tags = Table(
    "vocabulary_tags",
    metadata,
    Column("kind", ForeignKey("vocabularies.kind", ondelete="CASCADE"), primary_key=True),
    Column("tag", Text, primary_key=True),
    *(_define_required_column(name, ARRAY(Text)) for name in ("parents", "synonyms")),
)

tag_counts = Table(
    "tag_counts",
    metadata,
    Column("block", Integer, primary_key=True, autoincrement=False),
    _define_required_column("counts", JSON),
)
stale_tag_counts = Table(
    "stale_tag_counts",
    metadata,
    Column("block", Integer, primary_key=True),
    Column("transaction_id", BigInteger, primary_key=True, server_default=text("txid_current()")),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("device", Text),
    Column("problem", Text),
    _define_required_column("alive_until", Timestamp),
)

# A failure has been reported if its file's `finished_at` is recorded here.
reported_failures = Table(
    "reported_failures",
    metadata,
    Column("file_id", ForeignKey("files.id", ondelete="CASCADE"), primary_key=True),
    Column("finished_at", Timestamp),
)

# The qualified names of scenetag's relations outside this schema.
public_relations = Table("public_relations", metadata, Column("name", Text, primary_key=True))

Index("embeddings_by_version", embeddings.c.model, embeddings.c.version)
Index("contents_newest_first", contents.c.taken_local.desc().nulls_last(), contents.c.id.desc())
Index("contents_by_latitude", contents.c.latitude, contents.c.longitude, postgresql_where=text("latitude IS NOT NULL"))

taught_tags = Table(
    "taught_tags", metadata, Column("tag", Text, primary_key=True), Column("text", Text), Column("threshold", Double)
)
taught_examples = _define_taught_tag_table(
    "taught_examples",
    # The hash of the bytes that were taught, which identifies the example.
    Column("example", Text, primary_key=True),
    # The hash of those bytes after `generation` edits. A trigger on `files` adds each generation.
    Column("sha256", Text, primary_key=True, index=True),
    _define_required_column("generation", Integer, "0"),
)
taught_rules = _define_taught_tag_table(
    "taught_rules",
    Column("version", Text, primary_key=True),
    Column("vector", VECTOR(), nullable=False),
    *(Column(name, Double, nullable=False) for name in ("shift", "threshold", "slope")),
)


def replace_rows(
    connection: Connection,
    table: Table,
    content_ids: Sequence[int],
    rows: Sequence[dict[str, Any]],
    *,
    kind: str | None = None,
) -> None:
    """Replaces the rows of `content_ids` in a result table, or only those of `kind`, with `rows`, in one round trip."""
    if content_ids:
        statements = f"""
            DELETE FROM {table} WHERE content_id = ANY(:ids) {"AND kind = :kind" if kind else ""};
            INSERT INTO {table} SELECT * FROM json_populate_recordset(CAST(NULL AS {table}), :rows)"""
        connection.execute(text(statements), {"ids": list(content_ids), "kind": kind, "rows": json.dumps(rows)})


def replace_tags(connection: Connection, table: Table, kind: str, scores: Mapping[int, Mapping[str, float]]) -> None:
    """Replaces the tags or groups of one `kind`. `scores` is keyed by content id, then by tag."""
    rows = [
        {"content_id": content_id, "kind": kind, "tag": tag, "score": score}
        for content_id, by_tag in scores.items()
        for tag, score in by_tag.items()
    ]
    replace_rows(connection, table, [*scores], rows, kind=kind)
