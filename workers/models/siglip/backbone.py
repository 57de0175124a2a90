"""SigLIP's image tower as a PyTorch module."""

from pathlib import Path

from torch import Tensor, nn

from scenetag.workers.models.backbones import Backbone
from scenetag.workers.models.networks import load_transformer


class SiglipImageEmbedding(nn.Module):
    def __init__(self, directory: Path, backbone: Backbone) -> None:
        super().__init__()
        self.tower = load_transformer("SiglipVisionModel", directory)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.tower(pixels).pooler_output,)
