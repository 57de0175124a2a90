"""Resolves a tag name in a query to the library's tags and groups."""

import functools
from collections import defaultdict

from sqlalchemy import Connection, text

from scenetag.pipeline.db.tables import HAS_IRREGULAR_NAME
from scenetag.pipeline.ledger.tag_configuration import load_tag_mapping
from scenetag.pipeline.tags.names import normalize_tag_name, suggest_tags

TAG_TABLES = ("tags", "tag_groups")

# A loose index scan. DISTINCT would read every row.
_NAMES = """
    WITH RECURSIVE names (tag) AS (
        SELECT min(tag) FROM ledger.{table} WHERE {condition}
        UNION ALL SELECT (SELECT min(tag) FROM ledger.{table} WHERE {condition} AND tag > names.tag)
        FROM names WHERE tag IS NOT NULL)
    SELECT tag FROM names WHERE tag IS NOT NULL"""


class TagNames:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_spellings(self, tag: str) -> list[tuple[str, str]]:
        """Each table that has the tag in some letter case, with the name that it has there.

        A name that no photo has may be a synonym, or the original name of a renamed tag.
        """
        name = normalize_tag_name(tag)
        return self._find_spellings(name) or [
            spelling for target in self._resolve_synonym(name) for spelling in self._find_spellings(target)
        ]

    def list_tags(self) -> set[str]:
        """Returns the name of every stored tag and group."""
        return {name for table in TAG_TABLES for name in self._list_names(table)}

    def explain_unknown(self, tag: str) -> str:
        if load_tag_mapping(self._connection).get(normalize_tag_name(tag), tag) is None:
            return f"No photo is tagged {tag!r}: the tag is disabled. `scenetag tag-mapping --restore` enables it."
        return f"No photo is tagged {tag!r}.{suggest_tags(tag, self.list_tags())}"

    def _find_spellings(self, name: str) -> list[tuple[str, str]]:
        """`name` is normalized."""
        next_name = self._connection.scalar(text("SELECT min(tag) FROM ledger.tags WHERE tag >= :name"), {"name": name})
        return [*dict.fromkeys([("tags", name)] * (next_name == name) + self._listed_spellings.get(name, []))]

    def _resolve_synonym(self, name: str) -> list[str]:
        query = text("SELECT tag FROM public.tag_synonyms WHERE synonym = :name ORDER BY tag")
        return [*map(normalize_tag_name, self._connection.scalars(query, {"name": name}))]

    @functools.cached_property
    def _listed_spellings(self) -> dict[str, list[tuple[str, str]]]:
        """The groups and the irregular tags, by normalized name. Listing thousands of keywords would be slow."""
        spellings: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for table, condition in (("tags", HAS_IRREGULAR_NAME), ("tag_groups", "true")):
            for name in self._list_names(table, condition):
                spellings[normalize_tag_name(name)].append((table, name))
        return spellings

    def _list_names(self, table: str, condition: str = "true") -> list[str]:
        return [*self._connection.scalars(text(_NAMES.format(table=table, condition=condition)))]
