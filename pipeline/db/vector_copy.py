"""Embeddings in pgvector's binary form: a length, two unused bytes, then big-endian floats. Text is far slower."""

import io
import struct
from collections.abc import Iterable

import numpy as np
import psycopg2
from sqlalchemy import Connection, exc, text

_HEADER, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_CREATE_TABLE = """
    CREATE TEMPORARY TABLE IF NOT EXISTS sent_embeddings (sha256 text, model text, embedding vector)
    ON COMMIT DELETE ROWS"""


def unpack_vector(packed: bytes | memoryview) -> np.ndarray:
    """Decodes the output of `vector_send`."""
    return np.frombuffer(packed, ">f4", offset=4).astype(np.float32)


def send_embeddings(connection: Connection, rows: Iterable[tuple[str, str, np.ndarray]]) -> None:
    """Copies (sha256, model, vector) `rows` into the temporary table `sent_embeddings`, until the transaction ends.

    Call it before taking any lock: no Postgres timeout ends a COPY whose sender is frozen.
    """
    parts = [_HEADER]
    for sha256, model, vector in rows:
        fields = (sha256.encode(), model.encode(), struct.pack(">HH", len(vector), 0) + vector.astype(">f4").tobytes())
        parts += [struct.pack(">H", len(fields)), *(struct.pack(">I", len(field)) + field for field in fields)]
    data = b"".join([*parts, _TRAILER])
    connection.execute(text(_CREATE_TABLE))
    try:
        with connection.connection.cursor() as cursor:  # type: ignore[attr-defined]
            cursor.copy_expert("COPY sent_embeddings FROM STDIN (FORMAT binary)", io.BytesIO(data), len(data))
    except psycopg2.Error as error:  # SQLAlchemy has no COPY, so it has not seen the error.
        raise exc.DBAPIError("COPY", None, error) from error
