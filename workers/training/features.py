"""Backbone features of training and evaluation photos, cached by content hash so that an interrupted job resumes."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from safetensors.torch import load_file, save
from torch import Tensor

from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.errors import ScenetagError, UnreadablePhotoError
from scenetag.pipeline.progress import track_progress
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.decoding.inputs import ResizedInputs, resize_inputs
from scenetag.workers.models.backbones import EMBEDDING_SIDE, Backbone
from scenetag.workers.models.graphs import Graph
from scenetag.workers.runtimes.interface import Outputs
from scenetag.workers.runtimes.selection import choose_runtime


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))


def save_features(path: Path, features: Sequence[Tensor | np.ndarray]) -> None:
    tensors = map(torch.as_tensor, features)
    save_tensors(path, {str(index): _cast_floats(tensor, torch.float16) for index, tensor in enumerate(tensors)})


def load_features(path: Path) -> tuple[Tensor, ...]:
    return tuple(_cast_floats(tensor, torch.float32) for _, tensor in sorted(load_file(path).items()))


def _cast_floats(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def read_inputs(photo: Path, sides: Sequence[int], *, mirrored: bool = False) -> ResizedInputs:
    try:
        image = decode_photo(photo.read_bytes()).image
    except UnreadablePhotoError as error:
        raise ScenetagError(f"Cannot use {photo}: {error}. Repair or remove the file.") from error
    return resize_inputs(ImageOps.mirror(image) if mirrored else image, sides)


class FeatureCache:
    """Runs photos through the inference decoder and runtime, and stores one float16 file per photo."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.runtime = choose_runtime(settings)
        self.device = torch.device(self.runtime.device)
        torch.set_num_threads(settings.usable_cores)

    def get_cache_path(self, directory: str, content: bytes) -> Path:
        return self.settings.cache / "features" / directory / f"{hashlib.sha256(content).hexdigest()}.safetensors"

    def run_graph(self, graph: Graph, photos: Sequence[Path], *, mirrored: bool = False) -> Iterator[Outputs]:
        """Yields each photo's outputs, without caching them."""
        if not photos:
            return
        forward, batch_size = self.runtime.load_module(graph), self.settings.batch_size
        title = f"{graph.backbone.name} at {graph.sides[0]} px, {len(photos):,} {'mirrored ' * mirrored}photos"
        read_photo = functools.partial(read_inputs, sides=graph.sides, mirrored=mirrored)
        with ThreadPoolExecutor(self.settings.usable_cores) as executor:
            for start in track_progress(range(0, len(photos), batch_size), title):
                yield from forward([*executor.map(read_photo, photos[start : start + batch_size])])

    def extract_features(
        self, backbone: Backbone, side: int, photos: Sequence[Path], *, mirrored: bool = False
    ) -> list[Path]:
        """Computes any uncached features and returns each photo's cache path, for `load_features`."""
        return self._cache_outputs(Graph(backbone, (side,)), photos, mirrored=mirrored)

    def load_outputs(self, graph: Graph, photos: Sequence[Path]) -> Iterator[Outputs]:
        """Like `run_graph`, but cached."""
        for file in self._cache_outputs(graph, photos):
            yield tuple(tensor.numpy() for tensor in load_features(file))

    def _cache_outputs(self, graph: Graph, photos: Sequence[Path], *, mirrored: bool = False) -> list[Path]:
        directory = graph.get_cache_key(int8=self.runtime.int8) + ("-mirrored" if mirrored else "")
        files = [self.get_cache_path(directory, photo.read_bytes()) for photo in photos]
        missing = {file: photo for photo, file in zip(photos, files, strict=True) if not file.exists()}
        for file, outputs in zip(missing, self.run_graph(graph, [*missing.values()], mirrored=mirrored), strict=True):
            save_features(file, outputs)
        return files

    def embed_photos(self, backbone: Backbone, photos: Sequence[Path]) -> Tensor:
        return torch.stack([load_features(file)[0] for file in self.extract_features(backbone, EMBEDDING_SIDE, photos)])
