"""Evaluates detections against ground-truth boxes with pycocotools, at an IoU of 0.5."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from scenetag.pipeline.records import Detection
from scenetag.workers.training.metrics import Z_SCORE_95
from scenetag.workers.training.objects.datasets import ObjectSet

BOOTSTRAP_SAMPLES = 30


class BoxEvaluation:
    def __init__(self, dataset: ObjectSet, classes: list[str], detections: Sequence[Sequence[Detection]]) -> None:
        def build_annotation(image: int, label: str, corners: Sequence[float], **extra_fields: float) -> dict[str, Any]:
            x0, y0, x1, y1 = corners
            return {
                "image_id": image,
                "category_id": classes.index(label),
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                **extra_fields,
            }

        def build_coco_index(annotations: list[dict[str, Any]]) -> COCO:
            coco = COCO()
            coco.dataset = {
                "images": [{"id": image} for image in range(len(detections))],
                "categories": [{"id": category} for category in range(len(classes))],
                "annotations": [
                    {"id": annotation_id, "iscrowd": 0, **fields}
                    for annotation_id, fields in enumerate(annotations, start=1)
                ],
            }
            coco.createIndex()
            return coco

        # An area outside the evaluated range makes pycocotools ignore a box, as VOC ignores `difficult` boxes. Marking
        # it `iscrowd` would be more lenient: any detection inside it would be ignored too.
        truth = [
            build_annotation(image, box.label, box.corners, area=2 if box.ignored else 1)
            for image, photo in enumerate(dataset.photos)
            for box in photo.boxes
            if box.label in classes
        ]
        predictions = [
            build_annotation(
                image,
                detection.label,
                (detection.x0, detection.y0, detection.x1, detection.y1),
                score=detection.score,
                votes=detection.votes,
                area=1,
            )
            for image, photo in enumerate(detections)
            for detection in photo
            if detection.label in classes
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            self._evaluator = evaluator = COCOeval(build_coco_index(truth), build_coco_index(predictions), "bbox")
            evaluator.params.iouThrs, evaluator.params.maxDets = np.array([0.5]), [100]
            evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1]], ["all"]
            evaluator.evaluate()
        self._classes = classes
        self._matches = np.array(evaluator.evalImgs, object).reshape(len(classes), len(detections))
        # From 0 to 1, for each class that has a ground-truth box.
        self.average_precisions = self._compute_average_precisions(np.arange(len(detections)))
        self.mean_precision = _average_over_classes(self.average_precisions)

    def compute_margin(self) -> float:
        """Returns the half-width of the 95% confidence interval of `mean_precision`, by bootstrapping the photos."""
        photos = self._matches.shape[1]
        resampled = np.random.default_rng(0).integers(photos, size=(BOOTSTRAP_SAMPLES, photos))
        return Z_SCORE_95 * float(
            np.std([_average_over_classes(self._compute_average_precisions(indices)) for indices in resampled])
        )

    def get_match_results(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the score and the votes of each detection that is not ignored, and whether it is a true positive."""
        predictions = self._evaluator.cocoDt.anns
        rows = [
            (predictions[key]["score"], predictions[key]["votes"], matched > 0)
            for match in filter(None, self._matches.flat)
            for key, matched, ignored in zip(match["dtIds"], *match["dtMatches"], *match["dtIgnore"], strict=True)
            if not ignored
        ]
        scores, votes, correct = np.array(rows).reshape(-1, 3).T
        return scores, votes, correct

    def _compute_average_precisions(self, photos: np.ndarray) -> dict[str, float]:
        self._evaluator.evalImgs = self._matches[:, photos].ravel().tolist()
        with contextlib.redirect_stdout(io.StringIO()):
            self._evaluator.accumulate()
        precisions = self._evaluator.eval["precision"][0, :, :, 0, 0].mean(axis=0)
        return {name: float(value) for name, value in zip(self._classes, precisions, strict=True) if value >= 0}


def _average_over_classes(by_class: dict[str, float]) -> float:
    return sum(by_class.values()) / max(1, len(by_class))
