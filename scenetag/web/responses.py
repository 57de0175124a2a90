"""The JSON API's responses that are not plain results of `Library`."""

from pydantic import BaseModel

from scenetag.api.results import Match, Photo


class Problem(BaseModel):
    detail: str


class Matches(BaseModel):
    photos: list[Match]
    notes: list[str]


class PhotoDetails(Photo):
    similar: list[Match]
