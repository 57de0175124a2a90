"""Renaming and disabling tags in the whole library."""

import os
from collections.abc import Mapping
from pathlib import Path

from scenetag.api.arguments import Location
from scenetag.api.context import Context
from scenetag.api.derived_data import refresh_derived_data
from scenetag.api.results import TagMappingResult
from scenetag.pipeline.db import tables
from scenetag.pipeline.errors import InvalidArgumentError, ScenetagError
from scenetag.pipeline.ledger.tag_configuration import load_tag_configuration, load_tag_mapping, store_tag_mapping
from scenetag.pipeline.search.tag_names import TagNames
from scenetag.pipeline.tags.groups import GROUP_OF_OBJECT, load_category_groups
from scenetag.pipeline.tags.names import normalize_tag_name, suggest_tags
from scenetag.pipeline.tags.tag_mapping import TagMapping, parse_mapping_entry, read_tag_mapping


def get_tag_mapping(context: Context) -> TagMapping:
    with context.get_database().open_transaction() as connection:
        return load_tag_mapping(connection)


def change_tag_mapping(
    context: Context, changes: Location | Mapping[str, str | None], *, replace: bool
) -> TagMappingResult:
    """Validates all of `changes`, a CSV file or a mapping, before it stores any."""
    entries = read_tag_mapping(Path(changes)) if isinstance(changes, str | os.PathLike) else _parse_entries(changes)
    notes = _validate_tags(context, entries)
    database, catalog = context.get_database(), context.registry.catalog
    mapping = store_tag_mapping(database, catalog, entries, replace=replace)
    disabled_count = [*mapping.values()].count(None)
    return TagMappingResult(
        renamed_tags=len(mapping) - disabled_count,
        disabled_tags=disabled_count,
        refreshed_photos=refresh_derived_data(database, catalog),
        notes=notes,
    )


def _parse_entries(changes: Mapping[str, str | None]) -> TagMapping:
    entries = dict(parse_mapping_entry(*entry) for entry in changes.items())
    if len(entries) < len(changes):
        raise InvalidArgumentError("The same tag is named twice, in different spellings.")
    return entries


def _validate_tags(context: Context, entries: TagMapping) -> list[str]:
    """Raises ScenetagError for a tag that no model gives, since its entry would have no effect. Returns notes."""
    with context.get_database().open_transaction() as connection:
        configuration, stored_tags = load_tag_configuration(connection), TagNames(connection).list_tags()
        taught_tags = {normalize_tag_name(row.tag) for row in connection.execute(tables.taught_tags.select())}
    mapping, derivations = configuration.tag_mapping, context.registry.catalog.derivations
    vocabularies = [derivation.load_vocabulary() for derivation in derivations if derivation.load_vocabulary]
    declared_tags = [
        *(tag for vocabulary in vocabularies for tag in vocabulary.tags),
        *configuration.scene_mapping.values(),
        *load_category_groups().values(),
        *GROUP_OF_OBJECT.values(),
        *mapping,
    ]
    original_tags = {normalize_tag_name(name): tag for tag, name in mapping.items() if name}
    known_tags = {*map(normalize_tag_name, stored_tags)} - taught_tags - original_tags.keys()
    known_tags.update(map(normalize_tag_name, declared_tags))
    for tag in entries:
        if tag in known_tags:
            continue
        if tag in taught_tags:
            raise ScenetagError(f"{tag!r} is a taught tag. Remove it with `scenetag teach --remove`.")
        for original in (original_tags.get(tag), *(vocabulary.find_tag(tag) for vocabulary in vocabularies)):
            if original:
                raise ScenetagError(f"{tag!r} is another name of the tag {original!r}. Write {original!r}.")
        raise ScenetagError(f"No model gives the tag {tag!r}.{suggest_tags(tag, known_tags)}")
    return [
        f"The taught tag {tag!r} is unchanged. `scenetag teach --remove` removes it."
        for tag, name in entries.items()
        if tag in taught_tags and name != tag
    ]
