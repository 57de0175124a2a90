"""Ablations of OverFeat: the detections with one step of the method removed at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from scenetag.pipeline.progress import track_progress
from scenetag.pipeline.records import Detection
from scenetag.workers.models.backbones import DETR_RESNET
from scenetag.workers.models.objects.detector import Detector
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.objects.merge import merge_greedily
from scenetag.workers.models.objects.network import HeadOutput, convert_to_arrays, load_heads, select_best_windows
from scenetag.workers.models.objects.voting import Merge, find_candidates
from scenetag.workers.models.objects.windows import POOL, compute_window_layout
from scenetag.workers.training.features import FeatureCache, load_features
from scenetag.workers.training.objects.detr_teacher import DetrTeacher

NMS_OVERLAP = 0.5
ONE_MEMBER = "one member"

# A variant's name, and its index among the variants of that name.
Variant = tuple[str, int]


def apply_nms(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Has the interface of `merge_greedily`. A suppressed window gets cluster -1, so scores are not accumulated."""
    # `batched_nms` separates labels by offsetting their boxes, which needs float64 for a whole batch.
    corners, ranks = torch.from_numpy(boxes.T).double(), torch.from_numpy(scores).double()
    kept = batched_nms(corners, ranks, torch.from_numpy(labels), NMS_OVERLAP).numpy()
    cluster_ids = np.full(len(scores), -1)
    cluster_ids[kept] = kept
    return cluster_ids, boxes


def _iter_variants(
    head_outputs: list[HeadOutput], sides: list[int]
) -> Iterator[tuple[Variant, list[HeadOutput], np.ndarray, Merge]]:
    full_layout = compute_window_layout(sides)
    for member in range(head_outputs[0][0].shape[1]):
        member_outputs = [(logits[:, member, None], edges[:, member, None]) for logits, edges in head_outputs]
        yield (ONE_MEMBER, member), member_outputs, full_layout, merge_greedily
    for side, head_output in zip(sides, head_outputs, strict=True):
        yield (f"one scale, {side} px", 0), [head_output], compute_window_layout([side]), merge_greedily
    coarse = [(logits[:, :, ::POOL, ::POOL], edges[:, :, ::POOL, ::POOL]) for logits, edges in head_outputs]
    yield ("no fine stride", 0), coarse, compute_window_layout(sides, (0, 0)), merge_greedily
    yield ("plain NMS, no merge", 0), head_outputs, full_layout, apply_nms


@torch.no_grad()
def compute_ablated_detections(
    cache: FeatureCache, model_directory: ObjectModelDirectory, photos: Sequence[Path]
) -> dict[Variant, list[list[Detection]]]:
    """Returns each variant's detections, plus DETR's detections at the largest scale as a baseline."""
    detector = Detector(model_directory)
    neck, heads = (module.to(cache.device) for module in load_heads(model_directory))
    files = [cache.extract_features(DETR_RESNET, side, photos) for side in detector.scales]

    def load_batch(batch: Sequence[Path]) -> list[Tensor]:
        return [torch.stack(maps).to(cache.device) for maps in zip(*map(load_features, batch), strict=True)]

    detections: dict[Variant, list[list[Detection]]] = defaultdict(list)
    batch_size = cache.settings.batch_size
    for start in track_progress(range(0, len(photos), batch_size), "Running ablations"):
        head_outputs = [heads(neck(*load_batch(scale[start : start + batch_size]))) for scale in files]
        for variant, variant_outputs, layout, merge in _iter_variants(head_outputs, detector.scales):
            best_windows = convert_to_arrays(select_best_windows(variant_outputs))
            detections[variant] += detector.score_candidates(
                find_candidates(best_windows, layout, merge), len(best_windows[0]), min_score=0
            )
    detections[f"DETR itself, {detector.scales[0]} px", 0] = DetrTeacher(cache).detect_objects(files[0])
    return detections
