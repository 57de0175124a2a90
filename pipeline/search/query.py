"""Search queries and their validation."""

import calendar
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from scenetag.pipeline.errors import InvalidQueryError, ScenetagError
from scenetag.pipeline.sources import parse_source_uri

MAX_TAGS = 20
MAX_CHARACTERS = 4_096
DEFAULT_RADIUS_KM = 10.0


@dataclass(frozen=True)
class Circle:
    latitude: float
    longitude: float
    radius_km: float


@dataclass(frozen=True)
class Filters:
    tags: tuple[str, ...] = ()
    not_tags: tuple[str, ...] = ()
    first_day: date | None = None
    last_day: date | None = None
    source: str | None = None
    near: Circle | None = None


@dataclass(frozen=True)
class QueryEmbedding:
    """A query vector in the space of one version of the `search` embeddings."""

    # In pgvector's text form, of length 1.
    vector: str
    version: str
    # A cosine below this is no match, unless the query has a `min_score` of its own.
    default_min_score: float = -1
    # The photo that the vector came from, which is excluded from the results.
    photo_id: int | None = None


@dataclass(frozen=True)
class Query:
    filters: Filters = Filters()
    embedding: QueryEmbedding | None = None
    min_score: float | None = None

    def __post_init__(self) -> None:
        if self.min_score is None:
            return
        if not -1 <= self.min_score <= 1:
            raise InvalidQueryError("The lowest score must be from -1 to 1.")
        if not (self.embedding or self.filters.tags):
            raise InvalidQueryError("A lowest score needs something that is scored: a text, a photo or a tag.")

    @property
    def effective_min_score(self) -> float:
        """The lowest score that is a match."""
        if self.min_score is not None:
            return self.min_score
        return self.embedding.default_min_score if self.embedding else -1


def validate_text(text: str, label: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InvalidQueryError(f"{label} may have at most {MAX_CHARACTERS:,} characters.")
    if re.search("[\0\ud800-\udfff]", text):
        raise InvalidQueryError(f"{label} must be valid UTF-8 text.")
    return text


def parse_filters(
    *,
    tags: Sequence[str] = (),
    not_tags: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    source: str | None = None,
    near: str | None = None,
    within_km: float | None = None,
) -> Filters:
    if len(tags) + len(not_tags) > MAX_TAGS:
        raise InvalidQueryError(f"A search may name at most {MAX_TAGS} tags.")
    if within_km is not None and not near:
        raise InvalidQueryError("A distance needs a position to be near.")
    first_day, last_day = _parse_date_range(since)[0] if since else None, _parse_date_range(until)[1] if until else None
    if first_day and last_day and first_day > last_day:
        raise InvalidQueryError(f"{since} is later than {until}, so no day is between them.")
    return Filters(
        tags=tuple(validate_text(tag, "A tag") for tag in tags),
        not_tags=tuple(validate_text(tag, "A tag") for tag in not_tags),
        first_day=first_day,
        last_day=last_day,
        source=_parse_source_prefix(source) if source is not None else None,
        near=_parse_circle(near, DEFAULT_RADIUS_KM if within_km is None else within_km) if near else None,
    )


def _parse_source_prefix(source: str) -> str:
    try:
        return parse_source_uri(validate_text(source, "A source"))
    except ScenetagError as error:
        raise InvalidQueryError(str(error)) from error


def _parse_date_range(period: str) -> tuple[date, date]:
    """The first and last day of a year, a month or a day."""
    error = InvalidQueryError(f"{period[:40]!r} is not a date. Write 2023, 2023-06 or 2023-06-21.")
    if not (parts := re.fullmatch(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?", period.strip())):
        raise error
    year, month, day = parts.groups()
    try:
        first = date(int(year), int(month or 1), int(day or 1))
        last_month = int(month or 12)
        return first, date(first.year, last_month, int(day or calendar.monthrange(first.year, last_month)[1]))
    except ValueError:
        raise error from None


def _parse_circle(position: str, radius_km: float) -> Circle:
    error = InvalidQueryError(f"{position[:40]!r} is not a position. Write latitude,longitude in degrees: 60.17,24.94.")
    try:
        latitude, longitude = map(float, position.split(","))
    except ValueError:
        raise error from None
    if not (abs(latitude) <= 90 and abs(longitude) <= 180):
        raise error
    if not 0 < radius_km <= 40_000:
        raise InvalidQueryError("A distance must be over 0 and at most 40,000 km.")
    return Circle(latitude, longitude, radius_km)
