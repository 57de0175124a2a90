"""`scenetag eval objects`: average precision, tag precision and recall, and ablations."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from statistics import mean
from typing import Any

from scenetag.pipeline.errors import ScenetagError
from scenetag.workers.models.keywords.model import EMBEDDING_MODEL
from scenetag.workers.models.objects.detector import MIN_STORED_SCORE, Detector
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.inference import run_cached_models
from scenetag.workers.training.metrics import compute_calibration_error, compute_percent
from scenetag.workers.training.objects.ablations import compute_ablated_detections
from scenetag.workers.training.objects.box_evaluation import BoxEvaluation
from scenetag.workers.training.objects.datasets import ObjectPhoto, ObjectSet

# An object is large if its box covers more than this fraction of the photo.
LARGE_AREA = 0.02


class _TagCounts:
    """Photo counts per class. A tag that matches only an ignored box is neither correct nor incorrect."""

    def __init__(self, photos: Iterable[ObjectPhoto], tags: Iterable[Collection[str]]) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        for photo, predicted in zip(photos, map(set, tags), strict=True):
            expected = {box.label for box in photo.boxes if not box.ignored}
            large = {box.label for box in photo.boxes if not box.ignored and box.area > LARGE_AREA}
            incorrect = predicted - {box.label for box in photo.boxes}
            label_sets = {
                "expected": expected,
                "large": large,
                "correct": predicted & expected,
                "correct_large": predicted & large,
                "incorrect": incorrect,
            }
            for name, labels in label_sets.items():
                self._counts[name].update(labels)

    def compute_metrics(self, classes: Collection[str]) -> dict[str, float | None]:
        total = {name: sum(counts[label] for label in classes) for name, counts in self._counts.items()}
        return {
            "tags": total["correct"] + total["incorrect"],
            "precision": compute_percent(total["correct"], total["correct"] + total["incorrect"]),
            "recall": compute_percent(total["correct"], total["expected"]),
            "recall_large": compute_percent(total["correct_large"], total["large"]),
        }


def evaluate_objects(cache: FeatureCache, dataset: ObjectSet, *, ablations: bool) -> dict[str, Any]:
    """Returns the report. All results except the ablations come from the inference graph."""
    registry = ModelRegistry(cache.settings)
    directory = ObjectModelDirectory.load_selected(cache.settings)
    detector = Detector(directory)
    classes = [name for name in dataset.classes if name in detector.classes]
    if not classes:
        raise ScenetagError(
            f"{dataset.name} annotates none of the model's classes. Use a COCO or VOC dataset that does."
        )
    paths = [photo.path for photo in dataset.photos]
    outputs = cache.load_outputs(registry.graphs["objects"], paths)
    detections = [results for best_windows in outputs for results in detector.detect([best_windows], min_score=0)]
    evaluation = BoxEvaluation(dataset, classes, detections)
    results = run_cached_models(cache, registry, paths, ["objects", EMBEDDING_MODEL])
    counts = _TagCounts(dataset.photos, (by_kind["object"].tags for by_kind in registry.catalog.derive_tags(results)))
    unverified_counts = _TagCounts(dataset.photos, map(detector.derive_tags, detections))
    scores, votes, correct = evaluation.get_match_results()
    stored = scores >= MIN_STORED_SCORE

    variants: dict[str, list[float]] = defaultdict(list)
    for (name, _), ablated in (compute_ablated_detections(cache, directory, paths) if ablations else {}).items():
        variants[name].append(BoxEvaluation(dataset, classes, ablated).mean_precision)
    return {
        "photos": len(paths),
        "map": compute_percent(evaluation.mean_precision),
        "map_margin": compute_percent(evaluation.compute_margin()),
        "calibration_error": compute_calibration_error(scores[stored], correct[stored]),
        "tags": [
            {"classes": "all", **counts.compute_metrics(classes)},
            {"classes": "all but person", **counts.compute_metrics(set(classes) - {"person"})},
            {"classes": "all, unverified", **unverified_counts.compute_metrics(classes)},
        ],
        "votes": [
            {"votes": count, "detections": len(group), "precision": compute_percent(group.sum(), len(group))}
            for count in range(detector.members + 1)
            for group in [correct[stored & (votes == count)]]
        ],
        "classes": [
            {"class": name, "ap": compute_percent(precision), **counts.compute_metrics([name])}
            for name, precision in evaluation.average_precisions.items()
        ],
        "ablations": [
            {"with": name, "map": compute_percent(mean(precisions))} for name, precisions in variants.items()
        ],
    }
