"""Class activation maps: the scene head's weights applied to the backbone's last feature map."""

import functools
import threading
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.inputs import resize_inputs
from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.scenes.head import SceneHead
from scenetag.workers.runtimes.interface import Forward
from scenetag.workers.runtimes.selection import choose_runtime

if TYPE_CHECKING:
    from torch import nn


class _FeatureMapGraph(Graph):
    """Outputs the scene backbone's last feature map instead of its mean."""

    @property
    def variant(self) -> str:
        return "unpooled"

    def adapt_network(self, network: "nn.Module") -> "nn.Module":
        from torch import nn

        network.set_submodule("body.resnet.global_pool", nn.Identity())
        return network


class SceneMaps:
    """Loads the backbone on first use. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        directory = SceneModelDirectory.load_selected(settings)
        self._settings = settings
        self._head = SceneHead(directory)
        self._graph = _FeatureMapGraph(directory.get_scene_backbone())
        self._lock = threading.Lock()

    def compute_activation_map(self, image: Image.Image, category: str) -> np.ndarray:
        """Returns [row, column] over the whole photo, from 0 (no evidence for `category`) to 1 (the maximum)."""
        if category not in self._head.categories:
            raise ScenetagError(f"{category!r} is not a Places365 category.")
        with self._lock:
            ((feature_map,),) = self._forward([resize_inputs(image, self._graph.sides)])
        contributions = np.maximum(self._head.compute_cell_contributions(feature_map, category), 0)
        scaled: np.ndarray = contributions / max(contributions.max(), 1e-12)
        return scaled

    @functools.cached_property
    def _forward(self) -> Forward:
        return choose_runtime(self._settings).load_module(self._graph)
