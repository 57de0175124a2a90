"""`Library`, the facade over the job modules."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TextIO, Unpack, cast

from scenetag.api import administration, export, operations, results, search, tag_mapping, tagging, teach
from scenetag.api.arguments import Location, resolve_settings, validate_limit
from scenetag.api.backfill import Backfill, BackfillOptions, preview_backfill
from scenetag.api.context import Context
from scenetag.api.search import FilterArguments
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.diagnostics import CheckResult
from scenetag.pipeline.progress import ProgressCallback, use_progress_callback
from scenetag.pipeline.search import tag_counts
from scenetag.pipeline.settings import Settings
from scenetag.workers.batch.components import Components


def _report_progress[Method: Callable[..., Any]](method: Method) -> Method:
    """Sends the method's progress events to the library's `on_progress`."""

    @functools.wraps(method)
    def call_method(library: "Library", /, *args: Any, **kwargs: Any) -> Any:
        with use_progress_callback(library.on_progress):
            return method(library, *args, **kwargs)

    return cast(Method, call_method)


class Library:
    """A photo library in the configured database, or in the embedded one. It connects on first use.

    `overrides` are settings by name, such as `database_url=...`. They take precedence over `settings` and the
    `SCENETAG_*` variables. `components` replaces the model registry, the inference engine or the decoders.
    `batch_scheduling` lets CPU tagging switch the calling thread to Linux's SCHED_BATCH policy, for throughput.
    Methods may be called from several threads.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        on_progress: ProgressCallback | None = None,
        components: Components | None = None,
        batch_scheduling: bool = False,
        **overrides: Any,
    ) -> None:
        self.settings = resolve_settings(settings, overrides)
        self.on_progress = on_progress
        self._context = Context(self.settings, components=components or Components(), batch_scheduling=batch_scheduling)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnects, and stops the embedded server if no other process uses it."""
        self._context.close()

    def get_database(self) -> Database:
        """Returns the open database. Its `url` and SQLAlchemy `engine` serve for your own SQL."""
        return self._context.get_database()

    # Tagging

    @_report_progress
    def tag_source(
        self,
        source: Location,
        *,
        models: Sequence[str] | None = None,
        endpoint_url: str | None = None,
        allow_earlier_models: bool = False,
    ) -> results.SourceSummary:
        """Scans a directory or `s3://bucket/prefix`, and tags its new, changed and stale photos in this process."""
        return tagging.tag_source(
            self._context, source, models, endpoint_url, allow_earlier_models, queued=False, wait=True
        )

    @_report_progress
    def enqueue_source(
        self,
        source: Location,
        *,
        wait: bool = False,
        models: Sequence[str] | None = None,
        endpoint_url: str | None = None,
        allow_earlier_models: bool = False,
    ) -> results.SourceSummary:
        """Scans a source and queues its photos for the Celery workers. `wait` blocks until none is pending."""
        return tagging.tag_source(
            self._context, source, models, endpoint_url, allow_earlier_models, queued=True, wait=wait
        )

    @_report_progress
    def run_backfill(self, **options: Unpack[BackfillOptions]) -> results.BackfillResult:
        """Rescans every known source. Enqueues the work if `broker_url` is set, and otherwise tags in this process."""
        return Backfill(self._context, **options).run_once()

    @_report_progress
    def schedule_backfills(
        self, cron: str, on_result: Callable[[results.BackfillResult], object], **options: Unpack[BackfillOptions]
    ) -> None:
        """Runs a backfill at each time of the `cron` expression, until interrupted. Failures are logged."""
        # A context of its own, since it is closed after each backfill.
        Backfill(self._context.copy_configuration(), **options).run_on_schedule(cron, on_result)

    @_report_progress
    def preview_backfill(
        self, *, models: Sequence[str] | None = None, allow_earlier_models: bool = False
    ) -> results.BackfillPreview:
        """Counts what a backfill would do. Changes nothing."""
        return preview_backfill(self._context, models, allow_earlier_models=allow_earlier_models)

    def retry_failed_photos(self, source: Location | None = None) -> int:
        """Makes the failed photos pending again, and returns their number."""
        return operations.retry_failed_photos(self._context, source)

    def forget_photos(
        self, source: Location | None = None, *, only_deleted: bool = False, dry_run: bool = False
    ) -> int:
        """Removes the rows of a source, or of deleted photos, and returns the photo count. No file is touched."""
        return operations.forget_photos(self._context, source, only_deleted=only_deleted, dry_run=dry_run)

    def relocate_source(
        self, old: Location, new: Location, *, endpoint_url: str | None = None
    ) -> results.RelocationResult:
        """Records that a directory or prefix has moved. Its photos keep their ids and results, and none is read."""
        return operations.relocate_source(self._context, old, new, endpoint_url)

    def resolve_source(self, source: Location) -> str:
        """Returns the URI that `forget_photos` and `relocate_source` would act on."""
        return operations.resolve_recorded_source(self._context, source)

    # Reading

    def get_status(self) -> results.LibraryStatus:
        return operations.get_status(self._context)

    def get_photo(self, photo: Location | int) -> results.Photo:
        """Returns the metadata and results of the photo with this path, URI or id."""
        return operations.get_photo(self._context, photo)

    def count_tags(self) -> list[results.TagCount]:
        """Returns each tag once, with its exact photo count, most frequent first."""
        return [results.TagCount(**row) for row in tag_counts.list_tag_counts(self.get_database())]

    @_report_progress
    def search_photos(
        self,
        text: str | None = None,
        *,
        like: Location | int | None = None,
        limit: int = search.DEFAULT_LIMIT,
        offset: int = 0,
        **filters: Unpack[FilterArguments],
    ) -> results.SearchResults[results.Match]:
        """Finds photos by `text`, by similarity to `like` (a path, URI or id), or by filters alone. Best first."""
        query = search.build_query(self._context, text, like, filters)
        return search.search_photos(self._context, query, limit=limit, offset=offset)

    @_report_progress
    def count_facets(
        self, text: str | None = None, *, like: Location | int | None = None, **filters: Unpack[FilterArguments]
    ) -> results.Facets:
        """Counts a search's matches and their tags. With `text` or `like`, counts the best 500."""
        return search.count_facets(self._context, search.build_query(self._context, text, like, filters))

    @_report_progress
    def find_duplicates(
        self, *, limit: int | None = None, **filters: Unpack[FilterArguments]
    ) -> results.SearchResults[results.Duplicate]:
        """Finds exact and near copies, largest group first. `limit` counts groups."""
        return search.find_duplicates(self._context, filters, limit=validate_limit(limit))

    @_report_progress
    def export_photos(
        self,
        output: Location | TextIO,
        text: str | None = None,
        *,
        format: str | None = None,
        embeddings: bool = False,
        lightroom: bool = False,
        like: Location | int | None = None,
        limit: int | None = None,
        **filters: Unpack[FilterArguments],
    ) -> results.ExportResult:
        """Writes a search's matches to a file, a text stream (csv, jsonl) or a directory (xmp)."""
        target = export.build_export_target(output, format, embeddings=embeddings, lightroom=lightroom)
        query = search.build_query(self._context, text, like, filters)
        return export.export_photos(self._context, query, target, limit=validate_limit(limit))

    # Custom tags and the mappings

    @_report_progress
    def teach_tag(
        self,
        name: str,
        *,
        text: str | None = None,
        examples: Sequence[Location] = (),
        threshold: float | None = None,
        dry_run: bool = False,
        confirm: Callable[[results.TeachResult], bool] | None = None,
    ) -> results.TeachResult:
        """Creates or replaces a custom tag. `confirm` gets the preview, and returns whether to apply it."""
        return teach.teach_tag(
            self._context, name, text=text, examples=examples, threshold=threshold, dry_run=dry_run, confirm=confirm
        )

    @_report_progress
    def list_custom_tags(self) -> list[results.CustomTag]:
        return teach.list_custom_tags(self._context)

    def remove_custom_tag(self, name: str) -> None:
        teach.remove_custom_tag(self._context, name)

    def get_scene_mapping(self) -> dict[str, str]:
        """Returns each Places365 category's tag. An empty tag means none."""
        return operations.get_scene_mapping(self._context)

    @_report_progress
    def set_scene_mapping(self, path: Location | None) -> results.MappingResult:
        """Applies a CSV file of `category,tag` overrides, or resets them if `path` is None. Reads no photo."""
        return operations.set_scene_mapping(self._context, path)

    def get_tag_mapping(self) -> dict[str, str | None]:
        """Returns the new name of each renamed tag, and None for each disabled one."""
        return tag_mapping.get_tag_mapping(self._context)

    @_report_progress
    def update_tag_mapping(self, changes: Mapping[str, str | None]) -> results.TagMappingResult:
        """Renames each key to its value, in every kind. None disables it, and its own name restores it."""
        return tag_mapping.change_tag_mapping(self._context, changes, replace=False)

    @_report_progress
    def set_tag_mapping(self, mapping: Location | Mapping[str, str | None] | None) -> results.TagMappingResult:
        """Replaces the tag mapping with a `tag,new_tag` CSV file or a mapping. None resets it. Reads no photo."""
        return tag_mapping.change_tag_mapping(self._context, {} if mapping is None else mapping, replace=True)

    # Administration

    @_report_progress
    def run_search_maintenance(self) -> None:
        """Builds the vector index, refits custom tags and stores tag counts, if due. Tagging jobs also do."""
        self._context.run_search_maintenance()
        tag_counts.refresh_tag_counts(self.get_database())

    def migrate_database(self) -> str:
        """Creates or upgrades the schema, and returns its revision."""
        return administration.migrate_database(self._context)

    def create_backup(self, path: Location) -> int:
        """Writes the database to a new file in pg_dump's custom format, and returns its size in bytes."""
        return administration.create_backup(self._context, path)

    def restore_backup(self, path: Location) -> int:
        """Loads a backup into a database without scenetag's tables, and returns the photo count."""
        return administration.restore_backup(self._context, path)

    def run_checks(self, source: Location | None = None) -> Iterator[CheckResult]:
        """Yields the results of `scenetag doctor`. Changes nothing."""
        return administration.run_checks(self._context, source)
