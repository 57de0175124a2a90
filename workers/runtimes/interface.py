"""The interface between models and runtimes. Runtimes import no model."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from scenetag.workers.decoding.inputs import ResizedInputs

if TYPE_CHECKING:
    from torch import nn

Outputs = tuple[np.ndarray, ...]
# Starts inference on a batch and returns at once. Iterating blocks on each photo's outputs in order.
Forward = Callable[[Sequence[ResizedInputs]], Iterable[Outputs]]


class ModuleFactory(Protocol):
    """Describes a PyTorch module without importing PyTorch, which a CPU needs only to compile it."""

    @property
    def sides(self) -> tuple[int, ...]:
        """The side length in pixels of each square input."""

    def get_cache_key(self, *, int8: bool) -> str:
        """The cache key of the compiled module. It differs whenever the outputs may."""

    def build_module(self, trunks_dir: Path | None, *, int8: bool, saturating: bool = False) -> "nn.Module":
        """A module from one uint8 tensor [photo, side, side, RGB] for each of `sides` to a tuple of tensors."""


class Runtime(Protocol):
    device: str
    int8: bool

    def load_module(self, factory: ModuleFactory) -> Forward: ...
