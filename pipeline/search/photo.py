"""Where to read a photo of the library, by its id."""

from dataclasses import dataclass

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import PhotoNotFoundError
from scenetag.pipeline.search.selection import IN_LIBRARY, PHOTOS


@dataclass(frozen=True)
class PhotoLocation:
    uri: str
    # Of the content that was tagged. The file may have changed since.
    sha256: str
    source_uri: str
    endpoint: str | None


def get_photo_location(database: Database, photo_id: int) -> PhotoLocation:
    query = text(f"""
        SELECT f.uri, c.sha256, s.uri, s.endpoint FROM {PHOTOS} JOIN ledger.sources s ON starts_with(f.uri, s.uri)
        WHERE f.id = :id AND {IN_LIBRARY} ORDER BY s.uri LIMIT 1""")
    with database.open_transaction() as connection:
        if row := connection.execute(query, {"id": photo_id}).first():
            return PhotoLocation(*row)
    raise PhotoNotFoundError("The library has no such photo.")
