"""Short operations on a library: photo details, retrying, forgetting, relocating and the Scene mapping."""

import os
from pathlib import Path

from scenetag.api.arguments import Location
from scenetag.api.context import Context
from scenetag.api.derived_data import refresh_derived_data
from scenetag.api.results import LibraryStatus, MappingResult, Photo, RelocationResult
from scenetag.pipeline.db.embedded.server import has_data
from scenetag.pipeline.errors import InvalidArgumentError, ScenetagError
from scenetag.pipeline.ingest.relocation import relocate_photos
from scenetag.pipeline.ingest.scans import retry_failed_files
from scenetag.pipeline.ledger import erasure, queries, relocation, tag_configuration
from scenetag.pipeline.ledger.file_status import PHOTO_STATUSES
from scenetag.pipeline.ledger.source_registry import connect_source
from scenetag.pipeline.search.photo import get_photo_location
from scenetag.pipeline.sources import list_candidate_prefixes, list_candidate_uris, parse_source_uri
from scenetag.pipeline.tags import taxonomy
from scenetag.pipeline.thumbnails import prune_thumbnails


def parse_optional_source(source: Location | None) -> str | None:
    return None if source is None else parse_source_uri(os.fspath(source))


def resolve_recorded_source(context: Context, source: Location) -> str:
    """Returns the URI under which `source` is recorded, even if its path has since become a symlink."""
    candidate_uris = list_candidate_prefixes(os.fspath(source))
    with context.get_database().open_transaction() as connection:
        return relocation.resolve_recorded_prefix(connection, candidate_uris)


def get_status(context: Context) -> LibraryStatus:
    if context.settings.database_url or has_data(context.settings.home):
        return LibraryStatus(**queries.get_library_status(context.get_database()))
    # Reading the status must not create the embedded database.
    photos = dict.fromkeys(map(str, PHOTO_STATUSES), 0)
    return LibraryStatus(photos=photos, photos_per_second=None, seconds_left=None, sources=[], failures=[], workers=[])


def get_photo(context: Context, photo: Location | int) -> Photo:
    database = context.get_database()
    uris = (
        [get_photo_location(database, photo).uri] if isinstance(photo, int) else list_candidate_uris(os.fspath(photo))
    )
    details = queries.describe_photo(database, uris)
    with database.open_transaction() as connection:
        configuration = tag_configuration.load_tag_configuration(connection)
    scenes = [scene | {"tag": configuration.get_scene_tag(scene["category"])} for scene in details["scenes"]]
    return Photo.model_validate(details | {"scenes": scenes})


def retry_failed_photos(context: Context, source: Location | None) -> int:
    uri = parse_optional_source(source)
    return retry_failed_files(context.get_database(), uri)


def forget_photos(context: Context, source: Location | None, *, only_deleted: bool, dry_run: bool) -> int:
    if source is None and not only_deleted:
        raise InvalidArgumentError("Name a source, or select the deleted photos (--deleted, only_deleted=True).")
    uri, database = None if source is None else resolve_recorded_source(context, source), context.get_database()
    photo_count = erasure.count_erasable_photos(database, uri, only_deleted=only_deleted)
    if not dry_run:
        erasure.erase_photos(database, uri, only_deleted=only_deleted)
        prune_thumbnails(database, context.settings)
    return photo_count


def relocate_source(context: Context, old: Location, new: Location, endpoint_url: str | None) -> RelocationResult:
    old_uri, new_uri = resolve_recorded_source(context, old), parse_source_uri(os.fspath(new))
    database = context.get_database()
    with database.open_transaction() as connection:
        if not relocation.find_recorded_prefix(connection, [old_uri]):
            raise ScenetagError(f"No photo is recorded under {old_uri}. `scenetag status` lists the sources.")
    if old_uri == new_uri:
        raise InvalidArgumentError(
            f"The old and the new location are both {new_uri}. For a new endpoint, use `scenetag run --endpoint-url`."
        )
    return RelocationResult(**vars(relocate_photos(database, old_uri, connect_source(database, new_uri, endpoint_url))))


def get_scene_mapping(context: Context) -> dict[str, str]:
    with context.get_database().open_transaction() as connection:
        return tag_configuration.get_active_mapping(connection)


def set_scene_mapping(context: Context, path: Location | None) -> MappingResult:
    overrides = {} if path is None else taxonomy.read_mapping(Path(path))
    database, registry = context.get_database(), context.registry
    return MappingResult(
        changed_categories=tag_configuration.set_mapping(database, overrides, registry.versions),
        refreshed_photos=refresh_derived_data(database, registry.catalog),
    )
