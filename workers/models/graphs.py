"""Describes the module that a runtime runs, without importing PyTorch, which a CPU needs only to compile it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from scenetag.workers.models.backbones import EMBEDDING_SIDE, Backbone

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Graph:
    """A backbone at the input sizes `sides`. A subclass adds to it by overriding `variant` and `adapt_network`."""

    backbone: Backbone
    sides: tuple[int, ...] = (EMBEDDING_SIDE,)

    @property
    def variant(self) -> str:
        """Identifies the effect of `adapt_network` in the cache key."""
        return "trunk"

    def adapt_network(self, network: "nn.Module") -> "nn.Module":
        return network

    def get_cache_key(self, *, int8: bool) -> str:
        """Differs whenever the outputs may."""
        precision = f"int8-{hashlib.sha256(self.backbone.ranges.read_bytes()).hexdigest()[:8]}" if int8 else "float"
        return "-".join([self.backbone.version, self.variant, *map(str, self.sides), precision])

    def build_module(self, trunks_dir: Path | None, *, int8: bool, saturating: bool = False) -> "nn.Module":
        """Returns a module from one uint8 tensor [photo, side, side, RGB] for each of `sides` to a tuple of tensors."""
        from safetensors.torch import load_file

        from scenetag.workers.models.networks import Network
        from scenetag.workers.runtimes.quantization import quantize_network

        network = Network(self.backbone, trunks_dir)
        if int8:
            quantize_network(network, load_file(self.backbone.ranges), saturating=saturating)
        return self.adapt_network(network)
