"""`scenetag eval scenes`: top-1 and top-5 accuracy before and after Scene mapping, and tag precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.taxonomy import derive_scene_tags, load_default_mapping, sum_tag_probabilities
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.scenes.head import SceneHead
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.metrics import compute_calibration_error, compute_margin, compute_percent
from scenetag.workers.training.scenes.datasets import ScenePhoto


def evaluate_scenes(cache: FeatureCache, photos: Sequence[ScenePhoto]) -> list[dict[str, Any]]:
    """Returns two rows of percentages: the default vote of both models, and the scene backbone alone."""
    photos = [photo for photo in photos if photo.category]
    if not photos:
        raise ScenetagError("No photo is in a directory named after a Places365 category, such as `desert-sand`.")
    registry = ModelRegistry(cache.settings)
    head = SceneHead(SceneModelDirectory.load_selected(cache.settings))
    paths = [photo.path for photo in photos]
    embeddings = {
        model: cache.embed_photos(registry.graphs[model].backbone, paths).numpy() for model in ("scenes", "search")
    }
    labels = np.array([head.categories.index(photo.category) for photo in photos])
    return [
        {"models": ",".join(models), **_compute_metrics(head.categories, head.predict_probabilities(models), labels)}
        for models in (embeddings, {"scenes": embeddings["scenes"]})
    ]


def _compute_top_hits(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, per photo, whether the label is the top prediction and whether it is in the top five."""
    hits = np.argsort(-scores)[:, :5] == labels[:, None]
    return hits[:, 0], hits.sum(axis=1) > 0


def _compute_metrics(categories: list[str], probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    mapping = load_default_mapping()
    tags, totals = sum_tag_probabilities(probabilities, categories, mapping)
    expected_tags = np.array([tags.index(tag) if (tag := mapping[categories[label]]) else -1 for label in labels])
    has_expected_tag = expected_tags >= 0
    top1, top5 = _compute_top_hits(probabilities, labels)
    mapped1, mapped5 = _compute_top_hits(totals, expected_tags)
    is_tagged = np.array([*map(bool, derive_scene_tags(probabilities, categories, mapping))])
    return {
        "photos": len(labels),
        "top1": compute_percent(top1.mean()),
        "margin": compute_margin(top1),
        "top5": compute_percent(top5.mean()),
        # A photo of a category that Sift removes has no correct tag. It is excluded from the mapped accuracies, and its
        # tags count as incorrect in `first_tag_right`.
        "mapped_top1": compute_percent(mapped1.sum(), int(has_expected_tag.sum())),
        "mapped_top5": compute_percent(mapped5.sum(), int(has_expected_tag.sum())),
        "given_a_tag": compute_percent(is_tagged.mean()),
        "first_tag_right": compute_percent(mapped1[is_tagged].sum(), is_tagged.sum()),
        "calibration_error": compute_calibration_error(probabilities.max(axis=1), top1),
        "tag_calibration_error": compute_calibration_error(totals.max(axis=1), mapped1),
    }
