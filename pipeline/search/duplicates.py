"""Groups of exact and near copies."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database, disable_idle_timeout
from scenetag.pipeline.errors import InvalidQueryError
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.source_registry import list_sources
from scenetag.pipeline.ledger.versions import get_current_versions
from scenetag.pipeline.progress import track_progress
from scenetag.pipeline.search.query import Filters, Query
from scenetag.pipeline.search.ranking import Rows, SearchPage
from scenetag.pipeline.search.selection import PHOTO_COLUMNS, Selection
from scenetag.pipeline.search.vectors import DIMENSIONS
from scenetag.pipeline.search.verification import verify_files

NEAR_COPY_SCORE = 0.88
# Below this score, most pairs of a large library would pass the upper-bound prefilter.
LOWEST_SCORE = 0.8
PROJECTED_DIMENSIONS = 64
SAMPLE_SIZE = 4_096
BLOCK_SIZE = 128
MIN_PHOTOS_FOR_PROGRESS = 20_000
FETCH_SIZE = 1_000


def find_duplicates(
    database: Database, filters: Filters, *, min_score: float | None = None, groups: int | None = None
) -> SearchPage:
    """Returns rows with a `group`, largest group first. Scores are relative to the group's first, largest photo.

    Every row is a distinct file that its source has just confirmed.
    """
    min_score = NEAR_COPY_SCORE if min_score is None else min_score
    if not LOWEST_SCORE <= min_score <= 1:
        raise InvalidQueryError(f"For duplicates the lowest score must be from {LOWEST_SCORE} to 1.")
    with database.open_transaction() as connection:
        disable_idle_timeout(connection)
        selection = Selection(connection, Query(filters))
        photos = selection.fetch_rows(f"""
            SELECT {PHOTO_COLUMNS}, f.size, f.content_id,
                CASE f.status WHEN '{FileStatus.TAGGED}' THEN f.marker END AS marker {selection.rows}
            ORDER BY c.width::bigint * c.height DESC, f.size DESC, length(f.uri), f.uri""")
        copies: dict[int, Rows] = defaultdict(list)
        for photo in photos:
            copies[photo.pop("content_id")].append(photo)
        content_ids: list[int] = []
        vectors = np.empty((len(copies), DIMENSIONS), np.float16)
        for content_id, vector in _fetch_embeddings(connection, "search", list(copies)):
            vectors[len(content_ids)] = vector
            content_ids.append(content_id)
        scene_vectors = {
            key: _quantize_embedding(vector) for key, vector in _fetch_embeddings(connection, "scenes", content_ids)
        }
        sources = list_sources(connection)
    row_by_content = {content_id: row for row, content_id in enumerate(content_ids)}

    def compute_pair_score(first_id: int, other_id: int, cosine: float) -> float:
        """The lower of two models' cosines, since their false positives rarely coincide."""
        pair = [scene_vectors[key].astype(np.float32) for key in (first_id, other_id) if key in scene_vectors]
        if len(pair) < 2:
            return 1 - 2 * (1 - cosine)
        return min(cosine, float(pair[0] @ pair[1] / np.prod(np.linalg.norm(pair, axis=1))))

    def build_groups(photos_by_content: dict[int, Rows], ids: list[int], id_vectors: np.ndarray) -> list[Rows]:
        members = {key: [photo | {"score": 1.0} for photo in same] for key, same in photos_by_content.items()}
        for first, other, score in find_near_duplicates(
            id_vectors, min_score, lambda first, other, cosine: compute_pair_score(ids[first], ids[other], cosine)
        ):
            members[ids[first]] += [photo | {"score": score} for photo in members.pop(ids[other])]
        return sorted((group for group in members.values() if len(group) > 1), key=len, reverse=True)

    ranked = build_groups(copies, content_ids, vectors[: len(content_ids)])
    candidates = [photo for group in ranked for photo in group]
    verified_ids, notes = verify_files(candidates, sources)
    selection.notes += notes
    if len(verified_ids) < len(candidates):
        # Grouped again, since the first photo of a group may have been omitted.
        verified = {key: [photo for photo in same if photo["photo_id"] in verified_ids] for key, same in copies.items()}
        kept_ids = [key for key in content_ids if verified[key]]
        ranked = build_groups(verified, kept_ids, vectors[[row_by_content[key] for key in kept_ids]])
    rows = [
        {"group": number, **photo, "exact": photo["sha256"] == group[0]["sha256"]}
        for number, group in enumerate(ranked[:groups], start=1)
        for photo in group
    ]
    for row in rows:
        del row["marker"]
    if unembedded := len(copies) - len(content_ids):
        selection.notes.append(f"Without a current search embedding, {unembedded:,} can match only exact copies.")
    return SearchPage(rows, selection.notes)


def _fetch_embeddings(connection: Connection, model: str, content_ids: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the current embeddings of `content_ids` in order, omitting contents that have none."""
    query = text("""
        SELECT content_id, halfvec_send(embedding::halfvec) FROM ledger.embeddings
        WHERE content_id = ANY(:ids) AND model = :model AND version = :version""")
    values = {"model": model, "version": get_current_versions(connection).get(model)}
    for start in range(0, len(content_ids), FETCH_SIZE):
        ids = content_ids[start : start + FETCH_SIZE]
        packed = {row[0]: row[1] for row in connection.execute(query, {**values, "ids": ids})}
        yield from ((key, np.frombuffer(packed[key], ">f2", offset=4)) for key in ids if key in packed)


def _quantize_embedding(scenes_embedding: np.ndarray) -> np.ndarray:
    """One byte per channel, to save memory. The square root keeps a few large channels from dominating."""
    roots = np.sqrt(np.maximum(scenes_embedding.astype(np.float32), 1e-12))
    quantized: np.ndarray = np.rint(255 * roots / roots.max()).astype(np.uint8)
    return quantized


def find_near_duplicates(
    vectors: np.ndarray, min_score: float, rescore: Callable[[int, int, float], float]
) -> Iterator[tuple[int, int, float]]:
    """Yields (row, duplicate row, score). Greedy: each unassigned row is paired with all later rows near it.

    `rescore` is given two row numbers and their cosine, and may lower it.
    """
    if len(vectors) < 2:
        return
    projected = _project_vectors(vectors)
    unassigned = np.ones(len(vectors), bool)
    starts = range(0, len(vectors), BLOCK_SIZE)
    for start in track_progress(starts, "Comparing photos") if len(vectors) >= MIN_PHOTOS_FOR_PROGRESS else starts:
        for first, candidates in enumerate(
            projected[start : start + BLOCK_SIZE] @ projected[start:].T >= min_score - 1e-4, start
        ):
            if not unassigned[first]:
                continue
            unassigned[first] = False
            others = start + np.flatnonzero(candidates & unassigned[start:])
            cosines = vectors[others].astype(np.float32) @ vectors[first].astype(np.float32)
            near = cosines >= min_score
            for other, cosine in zip(others[near].tolist(), cosines[near].tolist(), strict=True):
                if (score := rescore(first, other, min(cosine, 1.0))) >= min_score:
                    unassigned[other] = False
                    yield first, other, score


def _project_vectors(vectors: np.ndarray) -> np.ndarray:
    """Returns short vectors whose dot products are upper bounds on those of `vectors`.

    Each holds the projection on the principal axes, followed by the norm of the residual.
    """
    sample = vectors[:: 1 + len(vectors) // SAMPLE_SIZE].astype(np.float32)
    axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, 1 - PROJECTED_DIMENSIONS :]
    rows = []
    for start in range(0, len(vectors), SAMPLE_SIZE):
        block = vectors[start : start + SAMPLE_SIZE].astype(np.float32)
        projection = block @ axes
        rows.append(np.column_stack([projection, np.linalg.norm(block - projection @ axes.T, axis=1)]))
    return np.concatenate(rows)
