"""Stores the library-wide settings that derivations read."""

import json

from sqlalchemy import Connection, delete, insert, select, text

from scenetag.pipeline.db import tables
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.ledger.versions import require_current_versions
from scenetag.pipeline.records import Versions
from scenetag.pipeline.tags.catalog import ModelCatalog
from scenetag.pipeline.tags.derivations import TagConfiguration
from scenetag.pipeline.tags.tag_mapping import TagMapping
from scenetag.pipeline.tags.taxonomy import SceneMapping, load_default_mapping

_SELECT_OVERRIDES = select(tables.scene_mapping)
_SELECT_TAG_MAPPING = select(tables.tag_mapping).order_by(tables.tag_mapping.c.tag)

# Contents with outdated embeddings cannot be derived again until their photos have been read, so their rows are mapped.
_MAP_OUTDATED_TAGS = """
    WITH removed AS (
        DELETE FROM {table} t USING ledger.contents c
        WHERE c.id = t.content_id AND kind = :kind AND tag = ANY(:tags) AND NOT c.versions @> :required
        RETURNING content_id, kind, CAST(:names AS jsonb) ->> tag AS tag, score)
    INSERT INTO {table} (content_id, kind, tag, score)
    SELECT content_id, kind, tag, max(score) FROM removed WHERE tag IS NOT NULL GROUP BY content_id, kind, tag"""


def load_tag_configuration(connection: Connection) -> TagConfiguration:
    return TagConfiguration(scene_mapping=get_active_mapping(connection), tag_mapping=load_tag_mapping(connection))


def load_tag_mapping(connection: Connection) -> TagMapping:
    return {row.tag: row.new_tag for row in connection.execute(_SELECT_TAG_MAPPING)}


def get_active_mapping(connection: Connection) -> SceneMapping:
    overrides = {row.category: row.tag for row in connection.execute(_SELECT_OVERRIDES)}
    return load_default_mapping() | overrides


def set_mapping(database: Database, mapping: SceneMapping, installed_versions: Versions) -> int:
    """Replaces the overrides of the default mapping and returns their count. `refresh_derived_tags` applies them."""
    rows = [{"category": name, "tag": tag} for name, tag in mapping.items() if load_default_mapping()[name] != tag]
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)
        require_current_versions(connection, installed_versions)
        connection.execute(delete(tables.scene_mapping))
        if rows:
            connection.execute(insert(tables.scene_mapping), rows)
    return len(rows)


def store_tag_mapping(database: Database, catalog: ModelCatalog, entries: TagMapping, *, replace: bool) -> TagMapping:
    """Adds `entries` to the tag mapping, or replaces it, and returns the result. `refresh_derived_tags` applies it.

    An entry that maps a tag to itself removes that tag's entry.
    """
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)
        require_current_versions(connection, catalog.versions)
        previous = load_tag_mapping(connection)
        mapping = {tag: name for tag, name in (entries if replace else previous | entries).items() if name != tag}
        connection.execute(delete(tables.tag_mapping))
        if mapping:
            connection.execute(insert(tables.tag_mapping), [{"tag": tag, "new_tag": mapping[tag]} for tag in mapping])
        _map_outdated_tags(connection, catalog, {tag: name for tag, name in mapping.items() if tag not in previous})
    return mapping


def _map_outdated_tags(connection: Connection, catalog: ModelCatalog, added_entries: TagMapping) -> None:
    # The rows that already have a new name are merged with the renamed ones.
    names = {name: name for name in added_entries.values() if name} | added_entries
    for derivation in catalog.derivations:
        if names and (required := catalog.get_required_versions(derivation)):
            values = {"tags": [*names], "names": json.dumps(names), "required": json.dumps(required)}
            for table in (tables.tags, tables.tag_groups):
                connection.execute(text(_MAP_OUTDATED_TAGS.format(table=table)), values | {"kind": derivation.kind})
