"""Custom scene backbones: another pretrained ResNet, or one with all layers fine-tuned on the labels."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.transforms import v2

from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.pipeline.progress import track_progress
from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.models.backbones import EMBEDDING_SIDE, WRN, Backbone, build_custom_backbone
from scenetag.workers.models.checkpoints import WEIGHTS_FILE, LocalWeights, compute_file_sha256, limit_hub_timeouts
from scenetag.workers.models.networks import Network
from scenetag.workers.training.calibration import calibrate_ranges
from scenetag.workers.training.features import FeatureCache, save_tensors
from scenetag.workers.training.scenes.datasets import ScenePhoto

# Aliases for timm's ImageNet weights. Any other timm ResNet can be selected by its timm name.
BACKBONE_ALIASES = {
    "resnet-50": "resnet50.a1_in1k",
    "resnet-200": "resnet200d.ra2_in1k",
    "resnext-50": "resnext50_32x4d.a1h_in1k",
    "resnext-101": "resnext101_32x8d.fb_swsl_ig1b_ft_in1k",
}
LEARNING_RATE = 1e-4
# The classifier is randomly initialized. A higher rate fits it before its gradients damage the pretrained backbone.
CLASSIFIER_LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
LABEL_SMOOTHING = 0.1
WARMUP_FRACTION = 0.05
STEPS_BETWEEN_CHECKPOINTS = 1000


def download_imagenet_backbone(cache: FeatureCache, name: str, directory: Path, photos: Sequence[Path]) -> Backbone:
    """Downloads a backbone into `directory`, so that the model directory is self-contained."""
    timm_name = BACKBONE_ALIASES.get(name, name)
    architecture = timm_name.partition(".")[0]
    if architecture not in timm.list_models(module="resnet"):
        choices = ", ".join([WRN.name, *BACKBONE_ALIASES])
        raise ScenetagError(f"{name!r} is not a ResNet. Use one of {choices}, or the timm name of a ResNet.")
    limit_hub_timeouts()
    try:
        resnet = timm.create_model(timm_name, pretrained=True, num_classes=0)
    except Exception as error:  # timm propagates the exceptions of the hub client and of its HTTP transport.
        raise ScenetagError(f"Cannot download timm/{timm_name}: {get_first_line(error)}. Check the network.") from error
    return _save_backbone(cache, architecture, resnet, directory, photos)


def _save_backbone(
    cache: FeatureCache, architecture: str, resnet: nn.Module, directory: Path, photos: Sequence[Path]
) -> Backbone:
    save_tensors(directory / WEIGHTS_FILE, resnet.state_dict())
    backbone = build_custom_backbone(
        architecture, LocalWeights(directory, compute_file_sha256(directory / WEIGHTS_FILE))
    )
    calibrate_ranges(backbone, photos, cache.settings.trunks_dir)
    return backbone


class _RandomCropDataset(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Indexed by (photo index, seed), so crops are independent of the loader's processes and of restarts."""

    def __init__(self, photos: Sequence[ScenePhoto], categories: list[str]) -> None:
        self._photos = [(photo.path, categories.index(photo.category)) for photo in photos]
        # Inference resizes the whole photo to a square, so crops are large and vary in aspect ratio.
        crop = v2.RandomResizedCrop(EMBEDDING_SIDE, scale=(0.35, 1), ratio=(0.6, 1.67))
        self._transform = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def __getitem__(self, index: tuple[int, int]) -> tuple[Tensor, int]:
        path, label = self._photos[index[0]]
        torch.default_generator.manual_seed(index[1])
        return self._transform(decode_photo(path.read_bytes()).image).permute(1, 2, 0), label


def train_backbone(
    cache: FeatureCache,
    initial_backbone: Backbone,
    photos: Sequence[ScenePhoto],
    directory: Path,
    *,
    epochs: int,
    seed: int,
) -> Backbone:
    """Fine-tunes all layers with a temporary classifier. The head is fitted afterwards, as for any backbone."""
    categories = sorted({photo.category for photo in photos})
    if len(categories) < 2:
        raise ScenetagError("--fine-tune needs labels: a directory for each of two or more Places365 categories.")
    batch_size, device, on_gpu = cache.settings.batch_size, cache.device, cache.device.type == "cuda"
    torch.manual_seed(seed)
    network = Network(initial_backbone, cache.settings.trunks_dir)
    resnet = network.get_submodule("body.resnet")
    classifier = nn.Linear(resnet.num_features, len(categories))  # type: ignore[arg-type]
    model = nn.ModuleList([network, classifier]).requires_grad_().train()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    rates = (LEARNING_RATE, CLASSIFIER_LEARNING_RATE)
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in model], weight_decay=WEIGHT_DECAY)

    order = torch.cat([torch.randperm(len(photos)) for _ in range(epochs)])
    batches = torch.stack([order, torch.randint(2**31, order.shape)], dim=1).split(batch_size)
    job_key = repr(
        (initial_backbone.version, [(photo.path.name, photo.category) for photo in photos], epochs, seed, batch_size)
    )
    checkpoint = (
        cache.settings.cache / "fine-tuning" / f"{hashlib.sha256(job_key.encode()).hexdigest()[:16]}.safetensors"
    )
    completed_steps = _load_checkpoint(checkpoint, model, optimizer) if checkpoint.exists() else 0
    loader = torch.utils.data.DataLoader(
        _RandomCropDataset(photos, categories),
        batch_sampler=(batch.tolist() for batch in batches[completed_steps:]),
        num_workers=cache.settings.usable_cores if on_gpu else 0,
        pin_memory=on_gpu,
    )
    for step, (pixels, labels) in zip(
        track_progress(range(completed_steps, len(batches)), "Fine-tuning"), loader, strict=True
    ):
        progress = (step + 0.5) / len(batches)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min(progress / WARMUP_FRACTION, 1) * (1 + math.cos(math.pi * progress)) / 2
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            logits = classifier(*network(pixels.to(device, non_blocking=True)))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.float(), labels.to(device), label_smoothing=LABEL_SMOOTHING).backward()
        optimizer.step()
        if (step + 1) % STEPS_BETWEEN_CHECKPOINTS == 0 or step + 1 == len(batches):
            _save_checkpoint(checkpoint, model, optimizer)
    return _save_backbone(cache, initial_backbone.architecture, resnet, directory, [photo.path for photo in photos])


def _save_checkpoint(file: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    states = optimizer.state_dict()["state"]
    moments = {f"{index}/{name}": value for index, state in states.items() for name, value in state.items()}
    save_tensors(file, model.state_dict() | moments)


def _load_checkpoint(file: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Restores `model` and `optimizer`, and returns the number of completed steps."""
    tensors, state = load_file(file), optimizer.state_dict()
    for key in [key for key in tensors if "/" in key]:
        index, name = key.split("/")
        state["state"].setdefault(int(index), {})[name] = tensors.pop(key)
    model.load_state_dict(tensors)
    optimizer.load_state_dict(state)
    return int(state["state"][0]["step"])
