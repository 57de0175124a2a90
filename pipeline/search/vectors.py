"""Stored `search` embeddings as query vectors, and pgvector's text format."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.search.query import QueryEmbedding, validate_text
from scenetag.pipeline.search.selection import IN_LIBRARY

DIMENSIONS = 768
ADD_EMBEDDINGS = "Run `scenetag backfill --models scenes,objects,search`."


def format_vector(numbers: Iterable[float]) -> str:
    return f"[{','.join(f'{number:.8g}' for number in numbers)}]"


def find_photo_id(connection: Connection, candidate_uris: Sequence[str]) -> int | None:
    """The id of the first of these URIs that the library holds."""
    query = f"SELECT id FROM ledger.files f WHERE uri = ANY(:uris) AND {IN_LIBRARY} ORDER BY array_position(:uris, uri)"
    photo_id: int | None = connection.scalar(
        text(query), {"uris": [validate_text(uri, "A URI") for uri in candidate_uris]}
    )
    return photo_id


def get_stored_embedding(database: Database, photo_id: int) -> QueryEmbedding | None:
    query = f"""
        SELECT e.embedding::text, e.version FROM ledger.files f JOIN ledger.embeddings e USING (content_id)
        WHERE f.id = :id AND e.model = 'search' AND {IN_LIBRARY}"""
    with database.open_transaction() as connection:
        row = connection.execute(text(query), {"id": photo_id}).first()
    return QueryEmbedding(row.embedding, row.version, photo_id=photo_id) if row else None


def explain_missing_embeddings(connection: Connection, version: str) -> str | None:
    """Why a search among this version's embeddings does not see the whole library, if a cheap query shows it."""
    ends = "SELECT min(version), max(version) FROM ledger.embeddings WHERE model = 'search'"
    first, last = connection.execute(text(ends)).one()
    if first is None:
        if connection.scalar(text("SELECT EXISTS (SELECT FROM ledger.contents)")):
            return f"No photo has a search embedding. {ADD_EMBEDDINGS}"
        return "No photo is tagged yet. Run `scenetag run DIRECTORY`."
    if first != version or last != version:
        return (
            f"Photos with a search embedding of another version than {version} are left out. Run `scenetag backfill`."
        )
    return None


def build_missing_embedding_error(uri: str) -> ScenetagError:
    return ScenetagError(f"{uri} has no current search embedding. {ADD_EMBEDDINGS}")
