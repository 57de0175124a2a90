"""Per-window target assignment and loss for one OverFeat member."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from scenetag.workers.training.objects.datasets import Box

WINDOWS_PER_OBJECT = 7
HARD_NEGATIVES_PER_PHOTO = 256
BOX_LOSS_WEIGHT = 1.5
MIN_OBJECT_CELLS = 0.75


@dataclass(frozen=True)
class GroundTruth:
    """A batch's ground-truth boxes, padded to equal length with ignored boxes."""

    boxes: Tensor  # [photo, object, 4]
    labels: Tensor  # [photo, object]
    ignored: Tensor  # [photo, object]
    labeled_classes: Tensor  # [photo, class]: True if the absence of a box means that the class is absent

    @classmethod
    def build_batch(
        cls, photos: Sequence[tuple[Sequence[Box], set[str]]], classes: list[str], device: torch.device
    ) -> "GroundTruth":
        length = max(1, *(len(boxes) for boxes, _ in photos))
        padding = Box(classes[0], (-1.0, -1.0, -1.0, -1.0), ignored=True)
        padded = [[*boxes, *[padding] * (length - len(boxes))] for boxes, _ in photos]
        return cls(
            torch.tensor([[box.corners for box in boxes] for boxes in padded], device=device),
            torch.tensor([[classes.index(box.label) for box in boxes] for boxes in padded], device=device),
            torch.tensor([[box.ignored for box in boxes] for boxes in padded], device=device),
            torch.tensor(
                [[name in labeled_classes for name in classes] for _, labeled_classes in photos], device=device
            ),
        )


def compute_window_loss(
    logits: Tensor, boxes: Tensor, centers: Tensor, side_cells: int, ground_truth: GroundTruth
) -> tuple[Tensor, Tensor]:
    """Returns the summed loss of logits [photo, window, class] and boxes [photo, window, 4], and its normalizer.

    A positive window's target score is its alignment with its object. Only positive windows train the regressor.
    """
    scores = logits.detach().sigmoid()
    sizes = ground_truth.boxes[..., 2:] - ground_truth.boxes[..., :2]
    ignored = ground_truth.ignored | (sizes.prod(-1).sqrt() * side_cells < MIN_OBJECT_CELLS)
    # A window covers 2 x 2 cells, so a smaller object is still assigned to the nearest window.
    offsets = (centers - (ground_truth.boxes[..., :2] + sizes / 2)[:, :, None]).abs()
    within = (offsets <= (sizes / 2).clamp(min=1 / side_cells)[:, :, None]).all(-1)

    quality, objects = _assign_targets(scores, boxes.detach(), within & ~ignored[..., None], ground_truth)
    photos, windows = quality.nonzero(as_tuple=True)
    quality, objects = quality[photos, windows], objects[photos, windows]
    labels = ground_truth.labels[photos, objects]
    box_loss = generalized_box_iou_loss(boxes[photos, windows], ground_truth.boxes[photos, objects]) @ quality
    positive_loss = _compute_focal_loss(logits[photos, windows, labels], quality)

    classes = functional.one_hot(ground_truth.labels, logits.shape[-1]).float()
    ignored_counts = (within & ignored[..., None]).float().transpose(1, 2) @ classes
    hardness = scores * ground_truth.labeled_classes[:, None] * (ignored_counts == 0)
    hardness[photos, windows, labels] = 0
    hardness, hardest = hardness.flatten(1).topk(min(HARD_NEGATIVES_PER_PHOTO, hardness[0].numel()), sorted=False)
    negatives = logits.flatten(1).gather(1, hardest)[hardness > 0]
    return positive_loss + _compute_focal_loss(
        negatives, torch.zeros_like(negatives)
    ) + BOX_LOSS_WEIGHT * box_loss, quality.sum()


def _assign_targets(scores: Tensor, boxes: Tensor, allowed: Tensor, ground_truth: GroundTruth) -> tuple[Tensor, Tensor]:
    """Assigns each object the windows with the best class score and IoU. Returns each window's target and object."""
    expected, predicted = ground_truth.boxes[:, :, None], boxes[:, None]
    intersection = (
        (expected[..., 2:].minimum(predicted[..., 2:]) - expected[..., :2].maximum(predicted[..., :2]))
        .clamp(min=0)
        .prod(-1)
    )
    areas = [(box[..., 2:] - box[..., :2]).clamp(min=0).prod(-1) for box in (expected, predicted)]
    overlap = intersection / (areas[0] + areas[1] - intersection).clamp(min=1e-9) * allowed
    class_scores = scores.transpose(1, 2).gather(1, ground_truth.labels[..., None].expand(-1, -1, scores.shape[1]))
    alignment = class_scores.sqrt() * overlap**3
    cutoff = alignment.topk(min(WINDOWS_PER_OBJECT, alignment.shape[-1])).values[..., -1:]
    best_overlap, objects = (overlap * (alignment >= cutoff)).max(dim=1)
    assigned = (objects[:, None] == torch.arange(alignment.shape[1], device=alignment.device)[:, None]) & (
        best_overlap[:, None] > 0
    )
    alignment, overlap = alignment * assigned, overlap * assigned
    quality = (alignment / alignment.amax(-1, keepdim=True).clamp(min=1e-12)).sqrt() * overlap.amax(-1, keepdim=True)
    return quality.amax(dim=1), objects


def _compute_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy @ (logits.sigmoid() - targets).square()
