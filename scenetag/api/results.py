"""The API's result types. Their fields are the keys of the CLI's `--json` output and of the gallery's JSON API."""

from collections.abc import Iterable
from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from scenetag.pipeline.records import Detection
from scenetag.pipeline.tags.names import GROUP_KIND, sort_kinds


class Result(BaseModel):
    # A column added to a view reaches the JSON output even before it is declared here.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class TagCount(Result):
    """`photos` have the tag under any kind. `kind` is the first of custom, object, scene, group and the others."""

    tag: str
    kind: str
    photos: int


class ScoredTag(Result):
    kind: str
    tag: str
    score: float

    @property
    def name(self) -> str:
        """`tag`, as a `Tagger` result names it."""
        return self.tag


class DistinctTag(Result):
    """A tag with all the kinds that it has on one photo, and the highest of their scores."""

    tag: str
    kinds: list[str]
    score: float


class Scene(Result):
    """A Places365 category, and the tag that the Scene mapping gives it."""

    rank: int
    category: str
    score: float
    tag: str | None


class EmbeddingInfo(Result):
    model: str
    version: str
    dimensions: int


class Photo(Result):
    """A row of the `photos` view with its results. The metadata is None until the file has been read."""

    id: int
    uri: str
    status: str
    error: str | None
    width: int | None
    height: int | None
    taken_local: datetime | None
    taken_at: datetime | None
    latitude: float | None
    longitude: float | None
    camera: str | None
    sha256: str | None
    size: int
    tags: list[ScoredTag]
    groups: list[ScoredTag]
    scenes: list[Scene]
    detections: list[Detection]
    embeddings: list[EmbeddingInfo]

    def list_distinct_tags(self) -> list[DistinctTag]:
        """Returns each name in `tags` and `groups` once, in any letter case, highest score first."""
        rows_by_name: dict[str, list[ScoredTag]] = {}
        for row in self.tags + [group.model_copy(update={"kind": GROUP_KIND}) for group in self.groups]:
            rows_by_name.setdefault(row.tag.lower(), []).append(row)
        tags = [
            DistinctTag(
                tag=min(row.tag for row in rows),
                kinds=sort_kinds(row.kind for row in rows),
                score=max(row.score for row in rows),
            )
            for rows in rows_by_name.values()
        ]
        return sorted(tags, key=lambda tag: (-tag.score, tag.tag))


class Match(Result):
    """`score` is None for a search with no text, photo or tag."""

    photo_id: int
    uri: str
    width: int
    height: int
    taken_local: datetime | None
    sha256: str
    score: float | None


class Duplicate(Match):
    """`score` and `exact` compare the photo with the first one of its `group`."""

    group: int
    size: int
    exact: bool


class SearchResults[MatchType: Match](list[MatchType]):
    """A list of matches. `notes` explain omissions, such as an unknown tag. `min_score` is the threshold applied."""

    def __init__(self, matches: Iterable[MatchType], *, notes: list[str], min_score: float) -> None:
        super().__init__(matches)
        self.notes = notes
        self.min_score = min_score


class Facets(Result):
    """The number of matching photos, and of each tag among them. A tag group's `kind` is `group`.

    If `estimated`, the numbers are scaled from a random sample, which may lack rare tags.
    """

    photos: int
    tags: list[TagCount]
    estimated: bool


class ExportResult(Result):
    """`skipped` counts the XMP sidecars that were not written, and `skip_reasons` explains the first few by path."""

    format: str
    written: int
    skipped: int = 0
    skip_reasons: dict[str, str] = Field(default_factory=dict)
    notes: list[str]


class SimilarPhoto(Result):
    uri: str
    similarity: float


class TeachResult(Result):
    """`photos` counts the matches. `missed` holds the best photos below `threshold`."""

    tag: str
    threshold: float
    photos: int
    best: list[SimilarPhoto]
    weakest: list[SimilarPhoto]
    missed: list[SimilarPhoto]
    applied: bool


class CustomTag(Result):
    """`current` is false while the tag has no rule for the current embeddings."""

    tag: str
    photos: int
    text: str | None
    examples: int
    threshold: float | None
    current: bool


class MappingResult(Result):
    changed_categories: int
    refreshed_photos: int


class TagMappingResult(Result):
    """`renamed_tags` and `disabled_tags` count the whole mapping after the change."""

    renamed_tags: int
    disabled_tags: int
    refreshed_photos: int
    notes: list[str]


class RelocationResult(Result):
    """`missing` counts those of `photos` that are not at the new location. The next scan marks them deleted."""

    old: str
    new: str
    photos: int
    missing: int


class StatusCounts(Result):
    """The photos of one source, by status."""

    source: str
    models: list[str]
    tagged: int
    pending: int
    failed: int
    archived: int
    deleted: int


class SourceSummary(StatusCounts):
    """A source after a tagging job. `unreadable` maps each entry that could not be listed to the reason."""

    queued: bool
    newly_tagged: int
    newly_failed: int
    passed_over: dict[str, int]
    unreadable: dict[str, str]
    seconds: float
    photos_per_second: float | None
    top_tags: list[TagCount]
    top_tags_estimated: bool


class SourcePreview(Result):
    """What a backfill would find in a source."""

    source: str
    listed: int
    new: int
    changed: int
    stale: int
    archived: int
    pending: int
    deleted: int
    unreadable: dict[str, str]


class BackfillResult(Result):
    """`errors` has a message for each problem, such as an unavailable source. The other sources were processed.

    A summary's `newly_failed` counts the failures that no earlier job has reported.
    """

    sources: list[SourceSummary]
    errors: list[str]


class BackfillPreview(Result):
    sources: list[SourcePreview]
    errors: list[str]


class SourceStatus(StatusCounts):
    by_model: dict[str, dict[str, int]]
    photos_per_second: float | None
    seconds_left: int | None
    scanned_at: datetime | None


class Failure(Result):
    photos: int
    error: str | None
    example: str


class Worker(Result):
    name: str
    device: str | None
    problem: str | None


class LibraryStatus(Result):
    """`photos` counts the whole library by status."""

    photos: dict[str, int]
    photos_per_second: float | None
    seconds_left: int | None
    sources: list[SourceStatus]
    failures: list[Failure]
    workers: list[Worker]
