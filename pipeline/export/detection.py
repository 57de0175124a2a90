"""Recognizes the files that `export` has written, which are the only ones that it may replace."""

from pathlib import Path

_TEXT_PREFIXES = (b'"photo_id","uri","score",', b'{"photo_id": ')
_PARQUET_MAGIC = b"PAR1"
_FIRST_COLUMNS = ["photo_id", "uri", "score"]


def is_export_file(path: Path) -> bool:
    """An empty file counts: it is a JSON Lines export of no photos, and what `mktemp` creates."""
    with path.open("rb") as file:
        start = file.read(max(map(len, _TEXT_PREFIXES)))
        if not start.startswith(_PARQUET_MAGIC):
            return not start or start.startswith(_TEXT_PREFIXES)
        import pyarrow.parquet  # Slow to import.

        try:
            return bool(pyarrow.parquet.read_schema(file).names[: len(_FIRST_COLUMNS)] == _FIRST_COLUMNS)
        except (pyarrow.ArrowInvalid, OSError):
            return False
