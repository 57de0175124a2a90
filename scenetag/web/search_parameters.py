"""The parameters of a search, which the pages and the API share."""

from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Path
from pydantic import BaseModel, Field, model_validator

from scenetag.api.search import FilterArguments
from scenetag.pipeline.search.ranking import MAX_LIMIT, MAX_OFFSET

PAGE_SIZE = 60
MAX_ID = 2**63 - 1

PhotoId = Annotated[int, Path(ge=0, le=MAX_ID)]


class SearchParameters(BaseModel):
    q: str | None = Field(default=None, description="What the photos show, in any language.")
    like: int | None = Field(default=None, ge=0, le=MAX_ID, description="Like the photo with this id.")
    tag: list[str] = Field(default=[], description="With each of these tags or groups.")
    not_tag: list[str] = Field(default=[], description="With none of these.")
    min_score: float | None = Field(
        default=None, description="The lowest score: of the similarity, or else of the tags."
    )
    since: str | None = Field(default=None, description="Taken in or after 2023, 2023-06 or 2023-06-21.")
    until: str | None = Field(default=None, description="Taken in or before this year, month or day.")
    source: str | None = Field(default=None, description="Under this directory or s3://bucket/prefix.")
    near: str | None = Field(default=None, description="Taken near latitude,longitude.")
    within: float | None = Field(default=None, description="How near, in km. The default is 10.")
    limit: int = Field(default=PAGE_SIZE, ge=1, le=MAX_LIMIT)
    offset: int = Field(default=0, ge=0, le=MAX_OFFSET)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A form sends its empty fields too. An empty `source` is kept, for the search to reject."""
        blanks = {name for name, value in values.items() if isinstance(value, str) and not value.strip()} - {"source"}
        return {name: value for name, value in values.items() if name not in blanks}

    @property
    def filters(self) -> FilterArguments:
        return {
            "tags": self.tag,
            "not_tags": self.not_tag,
            "min_score": self.min_score,
            "since": self.since,
            "until": self.until,
            "source": self.source,
            "near": self.near,
            "within_km": self.within,
        }

    def build_arguments(self, **changes: Any) -> dict[str, Any]:
        """Returns the non-default parameters after applying `changes`. `offset` resets to 0 unless it is changed."""
        updated = self.model_copy(update={"offset": 0, **changes})
        if not (updated.q or updated.like or updated.tag):
            updated.min_score = None
        return updated.model_dump(exclude_defaults=True)

    def build_url(self, path: str = "/", **changes: Any) -> str:
        return f"{path}?{urlencode(self.build_arguments(**changes), doseq=True)}".removesuffix("?")
