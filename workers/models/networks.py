"""Builds a backbone as a PyTorch module from uint8 pixels [photo, row, column, RGB] to a tuple of features."""

import pkgutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scenetag.workers.models.backbones import Backbone


def load_transformer(class_name: str, directory: Path, **options: Any) -> Any:
    """Loads part of a checkpoint, suppressing the library's report of unused weights."""
    import transformers  # The import takes seconds, and only SigLIP and training need it.

    # Both settings are global, and the calling application may use the library too.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    tqdm_hook = transformers.logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        return getattr(transformers, class_name).from_pretrained(directory, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(tqdm_hook)


class Network(nn.Module):
    """A backbone with its input normalization, so that pixels reach the device as bytes."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, trunks_dir: Path | None) -> None:
        super().__init__()
        self.body = pkgutil.resolve_name(backbone.module_class)(
            backbone.checkpoint.resolve_directory(trunks_dir), backbone
        )
        self.register_buffer("mean", 255 * torch.tensor(backbone.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(backbone.std).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        channels_first = pixels.permute(0, 3, 1, 2).to(self.mean.dtype)
        features: tuple[Tensor, ...] = self.body((channels_first - self.mean) / self.std)
        return features
