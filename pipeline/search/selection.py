"""A query as SQL. User input reaches Postgres only as bound values."""

import functools
import math
from collections.abc import Iterable
from datetime import datetime, time
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.ledger.source_registry import build_source_condition
from scenetag.pipeline.search.query import Circle, Query
from scenetag.pipeline.search.tag_names import TagNames

EARTH_RADIUS_KM = 6371.0

PHOTO_COLUMNS = "f.id AS photo_id, f.uri, c.width, c.height, c.taken_local, c.sha256"
PHOTOS = "ledger.files f JOIN ledger.contents c ON c.id = f.content_id"
IN_LIBRARY = "f.status NOT IN ('deleted', 'not a photo')"

# Compiling costs more than these queries take, and their pages are mostly in memory.
_PLANNING = "SET LOCAL jit = off; SET LOCAL random_page_cost = 1.1; SET LOCAL work_mem = '32MB'"


def configure_planner(connection: Connection) -> None:
    connection.execute(text(_PLANNING))


def format_id_array(ids: Iterable[int]) -> str:
    """Returns an array literal, which Postgres parses much faster than the ARRAY[...] that a bound list becomes."""
    return "{" + ",".join(map(str, ids)) + "}"


class Selection:
    """SQL fragments over the file `f` and its content `c`, for this transaction. `values` holds their parameters.

    Without `scored`, a search by tags selects the same photos with no score, which is quicker.
    """

    def __init__(self, connection: Connection, query: Query, *, scored: bool = True) -> None:
        configure_planner(connection)
        self._connection = connection
        self.values: dict[str, Any] = {}
        # Messages for the user, such as that a tag is unknown.
        self.notes: list[str] = []

        filters, embedding, min_score = query.filters, query.embedding, query.effective_min_score
        tags = [self._build_tag_subquery(tag, -1 if embedding else min_score) for tag in filters.tags]
        scoring_tag = tags.pop(0) if tags and scored and not embedding else None
        # Holds for a photo that passes the filters.
        self.condition = " AND ".join(
            [IN_LIBRARY, *map(_build_tag_condition, tags), *self._build_other_conditions(query)]
        )

        if embedding:
            self.vector = f"CAST({self.bind_value(embedding.vector)} AS vector)"
            self.version_condition = f"e.model = 'search' AND e.version = {self.bind_value(embedding.version)}"
            self.score = f"-(e.embedding <#> {self.vector})"
            self.order = "score DESC, f.id"
            join = f"JOIN ledger.embeddings e ON e.content_id = f.content_id AND {self.version_condition}"
            join += (
                f" AND {self.score} >= {self.bind_value(query.effective_min_score)}"
                if query.effective_min_score > -1
                else ""
            )
        elif scoring_tag:
            self.score, self.order = "t.score", "t.score DESC, f.id"
            # A name may be that of an object, a keyword and a group at once. The highest score is used.
            join = f"""JOIN {scoring_tag} t ON t.content_id = f.content_id AND NOT EXISTS (
                SELECT FROM {scoring_tag} better WHERE better.content_id = t.content_id
                AND (better.score, better.kind, better.branch, better.tag) > (t.score, t.kind, t.branch, t.tag))"""
        else:
            self.score, self.order, join = "NULL::real", "c.taken_local DESC NULLS LAST, c.id DESC, f.id", ""
        # Every match, once.
        self.rows = f"FROM {PHOTOS} {join} WHERE {self.condition}"

    def bind_value(self, value: Any) -> str:
        name = f"value_{len(self.values)}"
        self.values[name] = value
        return f":{name}"

    def fetch_rows(self, statement: str) -> list[dict[str, Any]]:
        return [dict(row) for row in self._connection.execute(text(statement), self.values).mappings()]

    @functools.cached_property
    def _tag_names(self) -> TagNames:
        return TagNames(self._connection)

    def _build_tag_subquery(self, tag: str, min_score: float) -> str:
        """The condition is outside the union. Postgres can then merge the tables' indexes in order of score."""
        if not (spellings := self._tag_names.get_spellings(tag)):
            self.notes.append(self._tag_names.explain_unknown(tag))
        tables = sorted({table for table, _ in spellings}) or ["tags"]
        names = [*map(self.bind_value, sorted({name for _, name in spellings}))] or ["NULL"]
        branches = [f"SELECT *, {number} AS branch FROM ledger.{table}" for number, table in enumerate(tables)]
        return f"""(
            SELECT * FROM ({" UNION ALL ".join(branches)}) tag_rows
            WHERE tag IN ({", ".join(names)}) AND score >= CAST({self.bind_value(min_score)} AS real))"""

    def _build_other_conditions(self, query: Query) -> list[str]:
        filters = query.filters
        conditions = [f"NOT {_build_tag_condition(self._build_tag_subquery(tag, -1))}" for tag in filters.not_tags]
        if filters.first_day:
            conditions.append(f"c.taken_local >= {self.bind_value(datetime.combine(filters.first_day, time.min))}")
        if filters.last_day:
            conditions.append(f"c.taken_local <= {self.bind_value(datetime.combine(filters.last_day, time.max))}")
        if filters.source:
            conditions.append(build_source_condition(self.bind_value(filters.source)))
        if filters.near:
            conditions.append(self._build_distance_condition(filters.near))
        if query.embedding and query.embedding.photo_id is not None:
            conditions.append(f"f.id <> {self.bind_value(query.embedding.photo_id)}")
        return conditions

    def _build_distance_condition(self, circle: Circle) -> str:
        """The haversine test, inside a box that the index can find and the planner can estimate."""
        angle = min(circle.radius_km / EARTH_RADIUS_KM, math.pi)
        south, north = (self.bind_value(circle.latitude + side * math.degrees(angle)) for side in (-1, 1))
        latitude, longitude = self.bind_value(circle.latitude), self.bind_value(circle.longitude)
        box = f"c.latitude BETWEEN {south} AND {north}"
        if abs(circle.latitude) + math.degrees(angle) < 90:
            longitude_span = math.degrees(math.asin(min(1, math.sin(angle) / math.cos(math.radians(circle.latitude)))))
            if abs(circle.longitude) + longitude_span < 180:
                west, east = (self.bind_value(circle.longitude + side * longitude_span) for side in (-1, 1))
                box += f" AND c.longitude BETWEEN {west} AND {east}"
        return f"""{box}
            AND sind((c.latitude - {latitude}) / 2) ^ 2
                + cosd(c.latitude) * cosd({latitude}) * sind((c.longitude - {longitude}) / 2) ^ 2
                <= {self.bind_value(math.sin(angle / 2) ** 2)}"""


def _build_tag_condition(tag_rows: str) -> str:
    return f"EXISTS (SELECT FROM {tag_rows} tagged WHERE tagged.content_id = f.content_id)"
