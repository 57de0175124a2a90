"""Checks duplicates against their sources. Users delete files by that list, and the ledger may be outdated."""

import hashlib
import os
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scenetag.pipeline.errors import PhotoError, ServiceUnavailableError
from scenetag.pipeline.formatting import format_count
from scenetag.pipeline.ledger.source_registry import RegisteredSource
from scenetag.pipeline.progress import track_progress
from scenetag.pipeline.search.ranking import Rows
from scenetag.pipeline.sources.base import Source
from scenetag.pipeline.sources.directory import convert_uri_to_path

THREAD_COUNT = 8
MIN_FILES_FOR_PROGRESS = 1_000


def verify_files(photos: Rows, registered_sources: Sequence[RegisteredSource]) -> tuple[set[int], list[str]]:
    """Returns the ids of the `photos` that still have their content, one for each file, and notes about the others.

    Each photo has `photo_id`, `uri`, `sha256` and `marker`, which is None unless it belongs to that content.
    """
    sources: list[Source] = []
    notes = []
    for registered in registered_sources:
        if any(photo["uri"].startswith(registered.uri) for photo in photos):
            try:
                source = registered.open()
                source.check()
                sources.append(source)
            except ServiceUnavailableError as error:
                notes.append(str(error))

    # Of the paths to one file, the first is kept, so symlinks come last.
    photos = sorted(photos, key=lambda photo: _is_behind_symlink(photo["uri"]))
    with ThreadPoolExecutor(THREAD_COUNT) as threads:
        results = threads.map(lambda photo: _identify_file(photo, sources), photos)
        steps = track_progress(photos, "Checking files") if len(photos) >= MIN_FILES_FOR_PROGRESS else photos
        identities = {photo["photo_id"]: identity for photo, identity in zip(steps, results, strict=True) if identity}
    if omitted_count := len(photos) - len(identities):
        notes.append(
            f"Omitted as missing, changed or unreadable: {format_count(omitted_count, 'file')}. "
            "`scenetag backfill` updates the library."
        )
    return set({identity: photo_id for photo_id, identity in reversed(identities.items())}.values()), notes


def _is_behind_symlink(uri: str) -> bool:
    return uri.startswith("/") and os.path.realpath(path := convert_uri_to_path(uri)) != path


def _identify_file(photo: dict[str, Any], sources: Sequence[Source]) -> Hashable | None:
    """Returns a value that all links to the file share, or None if it cannot be shown to have its content."""
    uri: str = photo["uri"]
    if not (source := next((source for source in sources if uri.startswith(source.uri)), None)):
        return None
    try:
        _, marker = source.read(uri, first_bytes=1)
        if marker != photo["marker"] and hashlib.sha256(source.read(uri)[0]).hexdigest() != photo["sha256"]:
            return None
        # The marker stands in for the device number, which differs between two mounts of one network share.
        return (os.stat(convert_uri_to_path(uri)).st_ino, marker, photo["sha256"]) if uri.startswith("/") else uri
    except (PhotoError, ServiceUnavailableError, OSError):
        return None
