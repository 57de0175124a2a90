"""The location of the gallery's cached thumbnails, and their removal."""

from pathlib import Path

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.settings import Settings

_SELECT_UNKNOWN = """
    SELECT hash FROM unnest(CAST(:hashes AS text[])) AS hash
    WHERE NOT EXISTS (SELECT FROM ledger.contents WHERE sha256 = hash)"""


def get_thumbnail_directory(settings: Settings) -> Path:
    return settings.cache / "thumbnails"


def get_thumbnail_path(settings: Settings, sha256: str) -> Path:
    return get_thumbnail_directory(settings) / sha256[:2] / f"{sha256}.jpg"


def prune_thumbnails(database: Database, settings: Settings) -> None:
    """Removes the thumbnail of every content that `database` lacks."""
    for directory in get_thumbnail_directory(settings).glob("??/"):
        if hashes := [path.stem for path in directory.glob(f"{directory.name}{'[0-9a-f]' * 62}.jpg")]:
            with database.open_transaction() as connection:
                unknown_hashes = connection.scalars(text(_SELECT_UNKNOWN), {"hashes": hashes}).all()
            for sha256 in unknown_hashes:
                get_thumbnail_path(settings, sha256).unlink(missing_ok=True)
