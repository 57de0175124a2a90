"""The scene backbone as a PyTorch module."""

from pathlib import Path

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from scenetag.workers.models.backbones import Backbone
from scenetag.workers.models.checkpoints import WEIGHTS_FILE


class ResNetEmbedding(nn.Module):
    """A residual network from timm, without its ImageNet classifier."""

    def __init__(self, directory: Path, backbone: Backbone) -> None:
        super().__init__()
        with torch.device("meta"):
            self.resnet = timm.create_model(backbone.architecture, num_classes=0)
        weights = {name: value for name, value in load_file(directory / WEIGHTS_FILE).items() if name[:3] != "fc."}
        self.resnet.load_state_dict(weights, assign=True)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.resnet(pixels),)
