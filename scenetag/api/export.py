"""Exporting the photos that match a query."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from scenetag.api.arguments import Location
from scenetag.api.context import Context
from scenetag.api.results import ExportResult
from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import InvalidArgumentError, ScenetagError
from scenetag.pipeline.export.detection import is_export_file
from scenetag.pipeline.export.rows import PhotoStream, stream_photos
from scenetag.pipeline.export.text_formats import write_csv, write_jsonl
from scenetag.pipeline.export.xmp import find_common_root, write_sidecars
from scenetag.pipeline.ledger.source_registry import list_sources
from scenetag.pipeline.search.query import Filters, Query
from scenetag.pipeline.search.ranking import find_photos

_TEXT_WRITERS: dict[str, Callable[[PhotoStream, TextIO], int]] = {"csv": write_csv, "jsonl": write_jsonl}
FORMATS = (*_TEXT_WRITERS, "parquet", "xmp")


@dataclass(frozen=True)
class ExportTarget:
    output: Path | TextIO
    format: str
    embeddings: bool
    lightroom: bool


def build_export_target(
    output: Location | TextIO, format: str | None, *, embeddings: bool, lightroom: bool
) -> ExportTarget:
    """Validates the options. Without `format`, the suffix of `output` selects it; no suffix means CSV."""
    destination = Path(output).expanduser() if isinstance(output, str | os.PathLike) else output
    suffix = destination.suffix[1:].lower() if isinstance(destination, Path) else ""
    if not format and suffix and suffix not in FORMATS:
        raise InvalidArgumentError(
            f"There is no .{suffix} format. Use a suffix among {', '.join(FORMATS)}, or specify the format (--format)."
        )
    format = format or suffix or "csv"
    if format not in FORMATS:
        raise InvalidArgumentError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if (embeddings and format != "parquet") or (lightroom and format != "xmp"):
        raise InvalidArgumentError("The embeddings option is for parquet, and the lightroom option for xmp.")
    if not isinstance(destination, Path):
        if format not in _TEXT_WRITERS:
            raise InvalidArgumentError(f"{format} needs an output path (--out).")
    elif format != "xmp" and (not destination.parent.is_dir() or (destination.exists() and not destination.is_file())):
        raise InvalidArgumentError(f"{destination} must be a regular file, in a directory that exists.")
    elif format != "xmp":
        _require_replaceable(destination)
    return ExportTarget(destination, format, embeddings, lightroom)


def _require_replaceable(path: Path) -> None:
    if path.exists() and not is_export_file(path):
        raise ScenetagError(f"{path} exists and is not an export, so it is not replaced. Choose another name.")


def _explain_empty_scope(database: Database, query: Query) -> list[str]:
    source = query.filters.source
    if find_photos(database, Query(Filters(source=source)), limit=1).photos:
        return []
    return [f"The library has no photos under {source}." if source else "The library has no photos."]


def export_photos(context: Context, query: Query, target: ExportTarget, *, limit: int | None) -> ExportResult:
    database = context.get_database()
    embedding_models = context.registry.catalog.embedding_models if target.embeddings else ()
    with stream_photos(database, query, limit=limit, embedding_models=embedding_models) as (photos, notes):
        if not isinstance(target.output, Path):
            written = _TEXT_WRITERS[target.format](photos, target.output)
            return ExportResult(format=target.format, written=written, notes=notes)
        if target.format != "xmp":
            path = target.output.resolve()
            with write_atomically(path) as partial_path:
                written = _write_table(photos, partial_path, target.format)
                _require_replaceable(path)  # Again, since it may have been created meanwhile.
                # An unknown tag, an unknown source or an empty library indicates a mistake in the command.
                is_data_loss = not written and path.exists() and path.stat().st_size
                if is_data_loss and (reasons := notes or _explain_empty_scope(database, query)):
                    raise ScenetagError(f"{' '.join(reasons)} The earlier export {target.output} is unchanged.")
            return ExportResult(format=target.format, written=written, notes=notes)
        with database.open_transaction() as connection:
            root = query.filters.source or find_common_root([source.uri for source in list_sources(connection)])
        report = write_sidecars(
            photos, target.output, root, replace_suffix=target.lightroom, parents=photos.load_primary_parents()
        )
    return ExportResult(
        format=target.format, written=report.written, skipped=report.skipped, skip_reasons=report.examples, notes=notes
    )


def _write_table(photos: PhotoStream, path: Path, format: str) -> int:
    if format == "parquet":
        from scenetag.pipeline.export.parquet import write_parquet  # pyarrow is slow to import.

        return write_parquet(photos, path)
    with path.open("w", encoding="utf-8", newline="") as file:
        return _TEXT_WRITERS[format](photos, file)
