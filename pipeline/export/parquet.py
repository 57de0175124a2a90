"""Parquet, with nested tags and boxes and, optionally, the embeddings."""

import itertools
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from sqlalchemy import Column

from scenetag.pipeline.db import tables
from scenetag.pipeline.export.rows import CONTENT_COLUMNS, PhotoStream

# About 20 MB with the two built-in embeddings.
ROW_GROUP_SIZE = 2_000

_ARROW_TYPES = {bool: pa.bool_(), int: pa.int32(), float: pa.float64(), str: pa.string()}
_SCORE = ("score", pa.float32())
_TAGS = pa.list_(pa.struct([("kind", pa.string()), ("tag", pa.string()), _SCORE]))
_CORNERS = [(corner, pa.float32()) for corner in ("x0", "y0", "x1", "y1")]


def _get_arrow_type(column: Column[Any]) -> pa.DataType:
    if column.type.python_type is datetime:
        return pa.timestamp("us", "UTC" if getattr(column.type, "timezone", False) else None)
    return _ARROW_TYPES[column.type.python_type]


_COLUMNS = {
    "photo_id": pa.int64(),
    "uri": pa.string(),
    "score": pa.float32(),
    **{name: _get_arrow_type(tables.contents.c[name]) for name in CONTENT_COLUMNS},
    "size": pa.int64(),
    "tags": _TAGS,
    "groups": _TAGS,
    "scenes": pa.list_(pa.struct([("rank", pa.int16()), ("category", pa.string()), _SCORE])),
    "detections": pa.list_(pa.struct([("label", pa.string()), _SCORE, ("votes", pa.int16()), *_CORNERS])),
}


def write_parquet(photos: PhotoStream, path: Path) -> int:
    columns = dict(_COLUMNS)
    for model in photos.embedding_models:
        columns |= {f"{model}_embedding": pa.list_(pa.float32()), f"{model}_version": pa.string()}
    schema, count = pa.schema(columns), 0
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for row_group in itertools.batched(photos, ROW_GROUP_SIZE):
            writer.write_table(pa.Table.from_pylist(list(row_group), schema))
            count += len(row_group)
    return count
