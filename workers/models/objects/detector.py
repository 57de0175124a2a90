"""OverFeat's last steps: detections from a photo's best windows, and object tags from its detections."""

from collections.abc import Iterable, Sequence

import numpy as np

from scenetag.pipeline.records import Detection
from scenetag.pipeline.tags.groups import GROUP_OF_OBJECT
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.objects.merge import compute_iou
from scenetag.workers.models.objects.voting import Candidates, find_candidates
from scenetag.workers.models.objects.windows import compute_window_layout

MIN_STORED_SCORE = 0.25
# A member votes for a detection if the detection would get this score from the member's own peak.
MIN_VOTE_SCORE = 0.2
# Without verification, this threshold gives 90% precision on held-out training photos.
MIN_TAG_SCORE = 0.3
# Animal classes are often confused; this threshold gives 95% held-out precision.
MIN_ANIMAL_TAG_SCORE = 0.65
# Boxes with at least this IoU show one object, which gets only its best label.
SAME_OBJECT_OVERLAP = 0.7


class Detector:
    def __init__(self, directory: ObjectModelDirectory) -> None:
        self.classes: list[str] = directory.description["classes"]
        self.scales: list[int] = directory.description["scales"]
        self.members: int = directory.description["members"]
        # Classes with too few training photos to give a tag.
        self.thin_classes: list[str] = directory.description["thin_classes"]
        self._score_weights = np.array(directory.description["score_weights"])
        self._layout = compute_window_layout(self.scales)

    def detect(
        self, photos: Iterable[Sequence[np.ndarray]], *, min_score: float = MIN_STORED_SCORE
    ) -> list[list[Detection]]:
        """`photos` has the graph's outputs for each photo. A photo's detections do not depend on the others."""
        outputs = [np.stack(output) for output in zip(*photos, strict=True)]
        return self.score_candidates(find_candidates(outputs, self._layout), len(outputs[0]), min_score=min_score)

    def score_candidates(self, candidates: Candidates, photo_count: int, *, min_score: float) -> list[list[Detection]]:
        """Returns each photo's detections in descending order of score."""
        scores = self._compute_scores(candidates.signals)
        votes = (self._compute_scores(candidates.member_signals) >= MIN_VOTE_SCORE).sum(axis=0)
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]
        columns = (candidates.photos, candidates.labels, scores, votes, *candidates.boxes)
        detections: list[list[Detection]] = [[] for _ in range(photo_count)]
        for photo, label, *values in zip(*(column[order].tolist() for column in columns), strict=True):
            detections[photo].append(Detection(self.classes[label], *values))
        return detections

    def _compute_scores(self, signals: np.ndarray) -> np.ndarray:
        scores: np.ndarray = 1 / (1 + np.exp(-(self._score_weights[:, None] * signals).sum(axis=-2)))
        return scores

    def derive_tags(self, detections: Sequence[Detection]) -> dict[str, float]:
        """Returns the score by label, for a photo without the embedding that verification needs."""
        return {
            label: detection.score
            for label, detection in self.propose_tags(detections).items()
            if GROUP_OF_OBJECT.get(label) != "animal" or detection.score >= MIN_ANIMAL_TAG_SCORE
        }

    def propose_tags(self, detections: Sequence[Detection]) -> dict[str, Detection]:
        """Returns the best eligible detection by label. `detections` must be in descending order of score.

        An eligible detection scores at least `MIN_TAG_SCORE`, has a majority of the votes, overlaps no better
        detection, and is not of `thin_classes`.
        """
        confident = [detection for detection in detections if detection.score >= MIN_TAG_SCORE]
        boxes = np.array([(box.x0, box.y0, box.x1, box.y1) for box in confident]).reshape(-1, 4).T
        overlaps_with_better = np.tril(compute_iou(boxes[:, :, None], boxes[:, None]), -1)
        tags: dict[str, Detection] = {}
        for detection, overlaps in zip(confident, overlaps_with_better, strict=True):
            if (
                detection.votes > self.members / 2
                and overlaps.max() < SAME_OBJECT_OVERLAP
                and detection.label not in self.thin_classes
            ):
                tags.setdefault(detection.label, detection)
        return tags
