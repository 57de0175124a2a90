"""`scenetag train objects`: caches the backbone's feature maps, trains each member and fits the detection score."""

import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.progress import track_progress
from scenetag.workers.models.backbones import DETR_RESNET
from scenetag.workers.models.model_directory import ModelDirectory
from scenetag.workers.models.objects import head
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.objects.head import Heads, Neck
from scenetag.workers.models.objects.merge import compute_iou
from scenetag.workers.models.objects.network import build_module_dict, convert_to_arrays, select_best_windows
from scenetag.workers.models.objects.voting import Candidates, find_candidates
from scenetag.workers.models.objects.windows import compute_window_layout
from scenetag.workers.training.features import FeatureCache, load_features, save_tensors
from scenetag.workers.training.objects import member as member_training
from scenetag.workers.training.objects import muon, window_loss
from scenetag.workers.training.objects.datasets import Box, ObjectSet
from scenetag.workers.training.objects.detr_teacher import DetrTeacher
from scenetag.workers.training.objects.member import BATCH_SIZE, Example, stack_scales, train_member
from scenetag.workers.training.optimization import fit_parameters

SCALES = (384, 192)
HELD_OUT_FRACTION = 0.08
NECK_PHOTOS = 200
MIN_PHOTOS = 10
MIN_PHOTOS_PER_TAG = 12
MATCH_OVERLAP = 0.5


def train_objects(
    cache: FeatureCache,
    datasets: Sequence[ObjectSet],
    output_directory: Path,
    *,
    members: int,
    epochs: int,
    seed: int,
    mirror: bool,
) -> ModelDirectory:
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    if not classes or sum(len(dataset.photos) for dataset in datasets) < MIN_PHOTOS:
        raise ScenetagError(f"Training needs {MIN_PHOTOS} photos or more, and a dataset with COCO or VOC annotations.")
    neck, examples, fingerprint = load_examples(cache, datasets, classes, seed, mirror=mirror)
    held_out, training = split_examples(examples)
    device = cache.device

    trained = []
    for index in range(members):
        member_seed = seed * 1000 + index
        file = cache.settings.cache / "members" / f"{fingerprint}-{epochs}-{member_seed}.safetensors"
        if not file.exists():
            title = f"Member {index + 1} of {members}"
            member = train_member(training, classes, seed=member_seed, epochs=epochs, device=device, title=title)
            save_tensors(file, member.state_dict())
        trained.append(Heads(1, len(classes)))
        trained[-1].load_state_dict(load_file(file))
    heads = Heads.concatenate_members(trained).to(device).requires_grad_(False)

    photo_counts = Counter(label for example in training for label in example.labels)
    sizes = {dataset.name: len(dataset.photos) for dataset in datasets}
    description = {
        "members": members,
        "scales": SCALES,
        "score_weights": _fit_score_weights(heads, held_out, classes, device),
        "training": {"photos": sizes, "epochs": epochs, "mirror": mirror, "seed": seed},
        "thin_classes": [name for name in classes if photo_counts[name] < MIN_PHOTOS_PER_TAG],
        "classes": classes,
    }
    weights = {name: tensor.cpu().numpy() for name, tensor in build_module_dict(neck, heads).state_dict().items()}
    return ObjectModelDirectory.write(output_directory, description, weights)


def split_examples(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Returns (held-out, training). Only annotated photos are held out: DETR's labels would inflate the score."""
    annotated_examples = [example for example in examples if example.annotated_classes]
    count = max(1, round(HELD_OUT_FRACTION * len(annotated_examples)))
    return annotated_examples[:count], annotated_examples[count:] + [
        example for example in examples if not example.annotated_classes
    ]


@torch.no_grad()
def load_examples(
    cache: FeatureCache, datasets: Sequence[ObjectSet], classes: list[str], seed: int, *, mirror: bool
) -> tuple[Neck, list[Example], str]:
    """Returns the neck, the examples in a seeded order, and a fingerprint of the inputs of member training."""
    teacher = DetrTeacher(cache)
    photos: list[tuple[tuple[Path, ...], list[Box], set[str], set[str]]] = []
    for dataset in datasets:
        paths = [photo.path for photo in dataset.photos]
        files = [cache.extract_features(DETR_RESNET, side, paths) for side in SCALES]
        files += [cache.extract_features(DETR_RESNET, side, paths, mirrored=True) for side in SCALES if mirror]
        teacher_classes = (set(classes) - set(dataset.classes)) & teacher.classes
        teacher_boxes = teacher.label_photos(files[0]) if teacher_classes else [[] for _ in dataset.photos]
        for photo, scale_files, boxes in zip(dataset.photos, zip(*files, strict=True), teacher_boxes, strict=True):
            boxes = photo.boxes + [box for box in boxes if box.label in teacher_classes]
            photos.append((scale_files, boxes, teacher_classes.union(dataset.classes), set(dataset.classes)))
    random.Random(seed).shuffle(photos)

    neck = Neck()
    sample = [load_features(files[0]) for files, *_ in photos[:NECK_PHOTOS]]
    for layer, sampled in zip((neck.fine, neck.coarse), zip(*sample, strict=True), strict=True):
        _fit_whitening(layer, torch.cat([cells.flatten(1).T for cells in sampled]))

    def apply_neck(file: Path) -> list[Tensor]:
        pairs = zip((neck.fine, neck.coarse), load_features(file), strict=True)
        return [layer(maps).permute(1, 2, 0).contiguous().half() for layer, maps in pairs]

    examples = []
    for scale_files, boxes, labeled_classes, annotated_classes in track_progress(photos, "Loading features"):
        maps = [*map(apply_neck, scale_files)]
        original, mirrored = maps[: len(SCALES)], maps[len(SCALES) :]
        mirror_image = (
            Example(mirrored, [box.flip_horizontally() for box in boxes], labeled_classes, annotated_classes)
            if mirror
            else None
        )
        examples.append(Example(original, boxes, labeled_classes, annotated_classes, mirror_image))
    fingerprint = hashlib.sha256(repr([classes, [(files[0].name, boxes) for files, boxes, *_ in photos]]).encode())
    for source in (head.__file__, member_training.__file__, muon.__file__, window_loss.__file__):
        fingerprint.update(Path(source).read_bytes())
    fingerprint.update(repr((DETR_RESNET.version, SCALES, HELD_OUT_FRACTION, NECK_PHOTOS, mirror)).encode())
    return neck, examples, fingerprint.hexdigest()[:16]


def _fit_whitening(layer: nn.Conv2d, cells: Tensor) -> None:
    """Sets `layer` to a PCA projection with partial whitening. Full whitening would amplify low-variance noise."""
    variances, axes = torch.linalg.eigh(cells.T.cov().double())
    variances, axes = variances[-layer.out_channels :].clamp(min=1e-8), axes[:, -layer.out_channels :]
    axes = axes * axes.sum(dim=0).sign()  # An eigenvector's sign is arbitrary.
    projection = (axes * variances**-0.25 / variances.sqrt().mean().sqrt()).T.half().float()
    bias = -projection @ cells.mean(dim=0)
    layer.load_state_dict({"weight": projection[..., None, None], "bias": bias})


def _fit_score_weights(
    heads: Heads, held_out: Sequence[Example], classes: list[str], device: torch.device
) -> list[float]:
    """Returns the logistic weights that map a candidate's signals to its probability of being a true positive."""
    matches = []
    layout = compute_window_layout(SCALES)
    for start in track_progress(range(0, len(held_out), BATCH_SIZE), "Fitting the score"):
        batch = held_out[start : start + BATCH_SIZE]
        best_windows = convert_to_arrays(select_best_windows([heads(cells) for cells in stack_scales(batch, device)]))
        matches += _match_candidates(find_candidates(best_windows, layout), batch, classes)
    signals = torch.tensor([signals for signals, _ in matches]).reshape(-1, 3)
    correct = torch.tensor([float(correct) for _, correct in matches])
    prior_weights = torch.tensor([1.0, 0.0, 0.0])

    def compute_loss(weights: Tensor) -> Tensor:
        data_loss = nn.functional.binary_cross_entropy_with_logits(signals @ weights, correct, reduction="sum")
        return (data_loss + (weights - prior_weights).square().sum()) / (1 + len(correct))

    return [round(weight, 4) for weight in fit_parameters(compute_loss, prior_weights).tolist()]


def _match_candidates(
    candidates: Candidates, batch: Sequence[Example], classes: list[str]
) -> list[tuple[list[float], bool]]:
    """Returns each candidate's signals and whether it is a true positive, skipping matches of ignored boxes."""
    matches: list[tuple[list[float], bool]] = []
    unmatched, signals = [list(example.boxes) for example in batch], candidates.signals.T.tolist()
    for index in np.argsort(-candidates.evidence):
        photo, label, corners = candidates.photos[index], classes[candidates.labels[index]], candidates.boxes[:, index]
        if label not in batch[photo].annotated_classes:
            continue
        same_class = (box for box in unmatched[photo] if box.label == label)
        match = next((box for box in same_class if compute_iou(corners, np.array(box.corners)) >= MATCH_OVERLAP), None)
        if match and match.ignored:
            continue
        matches.append((signals[index], match is not None))
        if match:
            unmatched[photo].remove(match)
    return matches
