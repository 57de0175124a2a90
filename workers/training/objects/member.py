"""Trains one OverFeat ensemble member on cached feature maps."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from scenetag.pipeline.cores import has_cpu_flag
from scenetag.pipeline.progress import track_progress
from scenetag.workers.models.objects.head import Heads, stack_maps
from scenetag.workers.models.objects.windows import POOL, compute_window_centers
from scenetag.workers.training.objects.datasets import Box
from scenetag.workers.training.objects.muon import Muon
from scenetag.workers.training.objects.window_loss import GroundTruth, compute_window_loss

BATCH_SIZE = 16
LEARNING_RATE = 2.5e-3
WARMUP_PHOTOS = 800
WEIGHT_DECAY = 0.1
CHANNEL_DROPOUT = 0.1
PRIOR_LOGIT = -4.6
# Photos of a class that occurs in less than this fraction of the photos are oversampled.
RARE_CLASS_FREQUENCY = 0.05


@dataclass(frozen=True)
class Example:
    # The neck's fine and coarse map at each scale: [row, column, channel], half precision.
    scales: list[list[Tensor]]
    boxes: list[Box]
    labeled_classes: set[str]
    # The subset of `labeled_classes` that the dataset annotates; DETR pseudo-labels the rest.
    annotated_classes: set[str]
    mirror_image: "Example | None" = None

    @property
    def labels(self) -> set[str]:
        return {box.label for box in self.boxes if not box.ignored}


def stack_scales(
    examples: Sequence[Example], device: torch.device, precision: torch.dtype = torch.float32
) -> list[Tensor]:
    """Returns the batched input of `Heads` for each scale."""
    return [
        stack_maps(*(torch.stack(maps).to(device, precision).permute(0, 3, 1, 2) for maps in zip(*scale, strict=True)))
        for scale in zip(*(example.scales for example in examples), strict=True)
    ]


def train_member(
    examples: Sequence[Example], classes: list[str], *, seed: int, epochs: int, device: torch.device, title: str
) -> Heads:
    """`seed` determines the initial weights, the photo order, mirroring, pooling offsets and dropout."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    member = Heads(1, len(classes))
    assert member.classifier.bias is not None
    torch.nn.init.constant_(member.classifier.bias, PRIOR_LOGIT)
    member.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    # bfloat16 nearly halves the training time on a CPU that supports it.
    precision = torch.bfloat16 if device.type == "cpu" and has_cpu_flag("_bf16") else torch.float32
    order = _sample_training_order(examples, epochs, rng)
    hidden_weights = [
        weight for part in (member.stem, member.blocks) for weight in part.parameters() if weight.ndim > 1
    ]
    muon = Muon(hidden_weights, WEIGHT_DECAY)
    other_weights = [weight for weight in member.parameters() if not any(weight is other for other in hidden_weights)]
    adam = torch.optim.AdamW(other_weights, weight_decay=0, fused=True)
    for start in track_progress(range(0, len(order), BATCH_SIZE), title):
        sampled = order[start : start + BATCH_SIZE]
        batch = [rng.choice([example, example.mirror_image or example]) for example in sampled]
        ground_truth = GroundTruth.build_batch(
            [(example.boxes, example.labeled_classes) for example in batch], classes, device
        )
        losses, weights = zip(
            *(
                _compute_scale_loss(member, cells, ground_truth, rng)
                for cells in stack_scales(batch, device, precision)
            ),
            strict=True,
        )
        member.zero_grad()
        (torch.stack(losses).sum() / torch.stack(weights).sum().clamp(min=1)).backward()
        torch.nn.utils.clip_grad_norm_(member.parameters(), 5)
        learning_rate = LEARNING_RATE * min((start + BATCH_SIZE) / WARMUP_PHOTOS, 1) * (1 - start / len(order))
        adam.param_groups[0]["lr"] = learning_rate
        adam.step()
        muon.step(learning_rate)
    return member


def _compute_scale_loss(
    member: Heads, cells: Tensor, ground_truth: GroundTruth, rng: random.Random
) -> tuple[Tensor, Tensor]:
    # One random offset costs a quarter of the fine stride, and also acts as translation augmentation.
    offset = (rng.randrange(POOL), rng.randrange(POOL))
    with torch.autocast(cells.device.type, torch.bfloat16, enabled=cells.dtype == torch.bfloat16):
        logits, edges = member(functional.dropout2d(cells, CHANNEL_DROPOUT, inplace=True), offset)
    centers = torch.from_numpy(compute_window_centers(cells.shape[-1], offset)).to(cells.device)
    boxes = centers.repeat(1, 2) + edges.flatten(1, 3)
    return compute_window_loss(logits.flatten(1, 3), boxes, centers, cells.shape[-1], ground_truth)


def _sample_training_order(examples: Sequence[Example], epochs: int, rng: random.Random) -> list[Example]:
    photo_counts = Counter(label for example in examples for label in example.labels)
    repeats = [
        max([1.0, *(math.sqrt(RARE_CLASS_FREQUENCY * len(examples) / photo_counts[label]) for label in example.labels)])
        for example in examples
    ]
    order = []
    for _ in range(epochs):
        epoch = [
            example
            for example, repeat_factor in zip(examples, repeats, strict=True)
            for _ in range(int(repeat_factor + rng.random()))
        ]
        order += rng.sample(epoch, len(epoch))
    return order
