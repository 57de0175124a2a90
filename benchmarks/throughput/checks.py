"""Validates a run: the side must store every result, and its embeddings must match the first side's."""

import json

import numpy as np

from benchmarks.throughput.run import RunFailedError
from scenetag.workers.models.scenes.spec import STORED_CATEGORIES

# Well below the similarity after int8 or a different resize, and above that of a different photo or model.
MIN_COSINE = 0.9


def require_every_result(run):
    def count_photos_with_rows(table, rows):
        subquery = f"SELECT FROM {table} WHERE starts_with(uri, %s) GROUP BY uri HAVING count(*) >= %s"
        return run.query_scalar(f"SELECT count(*) FROM ({subquery}) photos", run.photos.uri, rows)

    counts = {"a tagged status": run.count_tagged(run.photos)}
    if embedded := {"scenes", "search"} & set(run.models):
        counts["embeddings"] = count_photos_with_rows("embeddings", len(embedded))
    if "scenes" in run.models:
        counts["scenes"] = count_photos_with_rows("scenes", STORED_CATEGORIES)
    for result, count in counts.items():
        if count != run.photos.count:
            raise RunFailedError(f"{count} of {run.photos.count} photos have {result}")
    # A photo may contain no object, so only one detection is required.
    if "objects" in run.models and not count_photos_with_rows("detections", 1):
        raise RunFailedError("no photo has a detection")


def read_stored_embeddings(run):
    """Returns unit vectors keyed by (file name, dimension). The dimension identifies the model."""
    rows = run.execute_sql("SELECT uri, embedding::text FROM embeddings WHERE starts_with(uri, %s)", run.photos.uri)
    vectors = [(uri.rpartition("/")[2], np.array(json.loads(text))) for uri, text in rows]
    return {(name, len(vector)): vector / np.linalg.norm(vector) for name, vector in vectors}


def measure_agreement(embeddings, reference):
    """Returns the lowest per-model mean cosine similarity on the common photos, or None without embeddings."""
    if not reference:
        return None
    common_keys = embeddings.keys() & reference.keys()
    if not common_keys:
        raise RunFailedError("it has no embedding in common with the first side")
    cosine = min(
        float(np.mean([embeddings[key] @ reference[key] for key in common_keys if key[1] == length]))
        for length in {length for _, length in common_keys}
    )
    if not cosine >= MIN_COSINE:
        raise RunFailedError(f"its embeddings differ from the first side's: a mean cosine of {cosine:.3f}")
    return cosine
