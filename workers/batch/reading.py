"""Reads a claimed photo, and uses the ledger to classify the errors that a source cannot classify alone."""

import contextlib

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import (
    AccessDeniedError,
    FileReadError,
    MissingPhotoError,
    PhotoError,
    PhotoUnavailableError,
    RefusedPhotoError,
    UnreadablePhotoError,
)
from scenetag.pipeline.ledger.file_states import record_io_error
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.mounts import list_mounts
from scenetag.pipeline.ledger.source_registry import build_source_condition
from scenetag.pipeline.sources.base import Source
from scenetag.pipeline.sources.directory import can_read_from_same_device
from scenetag.pipeline.sources.filesystems import MountTable

PROBED_PHOTO_COUNT = 3
# A file fails after this many I/O errors, a lease period or more apart, each while an adjacent photo was readable.
MAX_IO_ERRORS = 3
# How far a tagged photo may be from that file, in URI order.
MAX_ADJACENT_FILES = 1_000

_SELECT_TAGGED_URIS = text(f"""
    SELECT uri FROM ledger.files f
    WHERE status = '{FileStatus.TAGGED}' AND content_id IS NOT NULL AND {build_source_condition(":source")}
    LIMIT {PROBED_PHOTO_COUNT}""")

_SELECT_ADJACENT_URI = f"""
    SELECT uri FROM (
        SELECT uri, status FROM ledger.files f WHERE uri {{operator}} :uri AND {build_source_condition(":source")}
        ORDER BY uri {{order}} LIMIT {MAX_ADJACENT_FILES}) adjacent
    WHERE status = '{FileStatus.TAGGED}' ORDER BY uri {{order}} LIMIT 1"""


def read_photo(
    database: Database, source: Source, uri: str, *, lease_seconds: float, **options: int
) -> tuple[bytes, str]:
    """As `source.read`."""
    try:
        return source.read(uri, **options)
    except FileReadError as error:
        if _can_read_adjacent_photo(database, source, uri):
            with database.open_transaction() as connection:
                error_count = record_io_error(connection, uri, min_interval_seconds=lease_seconds)
            if error_count >= MAX_IO_ERRORS:
                raise UnreadablePhotoError(
                    f"the file gave an I/O error on {error_count} attempts, while other files of its disk were readable"
                ) from error
        raise
    except MissingPhotoError as error:
        with database.open_transaction() as connection:
            mounts = list_mounts(connection, uri)
        if mounts and mounts[-1].has_changed(MountTable()):
            raise PhotoUnavailableError(f"Cannot read {uri}. Check that {mounts[-1].uri} is mounted.") from error
        raise
    except AccessDeniedError:
        if not _can_read_tagged_photo(database, source):
            raise
    except RefusedPhotoError:
        pass
    # Another object has just been read, but perhaps only because an outage has ended since the refusal.
    return source.read(uri, **options)


def _can_read_adjacent_photo(database: Database, source: Source, uri: str) -> bool:
    with database.open_transaction() as connection:
        adjacent_uris = [
            connection.scalar(
                text(_SELECT_ADJACENT_URI.format(operator=operator, order=order)), {"source": source.uri, "uri": uri}
            )
            for operator, order in (("<", "DESC"), (">", "ASC"))
        ]
    return any(can_read_from_same_device(uri, other_uri) for other_uri in adjacent_uris if other_uri)


def _can_read_tagged_photo(database: Database, source: Source) -> bool:
    with database.open_transaction() as connection:
        uris = connection.scalars(_SELECT_TAGGED_URIS, {"source": source.uri}).all()
    for uri in uris:
        with contextlib.suppress(PhotoError, PhotoUnavailableError):
            source.read(uri, first_bytes=1)
            return True
    return False
