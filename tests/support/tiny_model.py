"""Test doubles for inference and decoding, passed in through `Components`.

In process: `Library(database_url=..., components=TINY_COMPONENTS)`. As commands: `TinyFleet`.
"""

import os
import signal
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from scenetag.pipeline.records import Detection, Metadata
from scenetag.pipeline.tags.derivations import DerivedTags
from scenetag.workers.batch.components import Components
from scenetag.workers.decoding.inputs import resize_inputs
from scenetag.workers.models.registry import ModelRegistry

CRASHING_WIDTH = 13
RAISING_WIDTH = 14
EMBEDDING_DIMENSIONS = {"scenes": 2048, "search": 768}
# These share one box, so only the first gives a tag.
OVERLAPPING_LABELS = ("dog", "person", "car", "chair", "cup")


def _wait_while_exists(name):
    while Path(name).exists():
        Path(f"{name}.reached").touch()
        time.sleep(0.02)


class TinyEngine:
    """Gives outputs of the real sizes. A photo's object tags are `dog` and its size, such as `100x20`.

    Files in the working directory control it: it blocks while `hold` or `hold-load` exists, and raises while `break`
    does. A photo of CRASHING_WIDTH kills the process, and one of RAISING_WIDTH raises.
    """

    device = "cpu"

    def __init__(self, settings, registry):
        self._random = np.random.default_rng(0)

    def load(self, models):
        _wait_while_exists("hold-load")

    def run_models(self, photos):
        _wait_while_exists("hold")
        time.sleep(len(photos) * float(os.environ.get("TINY_SECONDS_PER_PHOTO", 0)))
        if Path("break").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        for _, result in photos:
            width, height = result.metadata.width, result.metadata.height
            if width == CRASHING_WIDTH:
                os.kill(os.getpid(), signal.SIGKILL)
            if width == RAISING_WIDTH:
                raise ValueError("attempt to get argmax of an empty sequence")
            for model in sorted(result.models & EMBEDDING_DIMENSIONS.keys()):
                vector = self._random.random(EMBEDDING_DIMENSIONS[model], np.float32) - 0.5 * (model == "search")
                result.embeddings[model] = vector / np.linalg.norm(vector)
            if "objects" in result.models:
                result.detections = [
                    Detection(f"{width}x{height}", 0.9, 7, 0.8, 0.8, 1, 1),
                    *(Detection(label, 0.8, 7, 0.1, 0.2, 0.7, 0.9) for label in OVERLAPPING_LABELS),
                ]


class InProcessDecoders:
    """The real decoders, without the cost of starting a process."""

    def __init__(self, settings):
        pass

    def decode(self, content, sides):
        from scenetag.workers.decoding.decode import decode_photo

        photo = decode_photo(content)
        return photo.metadata, resize_inputs(photo.image, sides)

    def close(self):
        pass


class NullDecoders(InProcessDecoders):
    """For timing the ledger alone: every file is a 12 MP photo with EXIF and no pixels."""

    def decode(self, content, sides):
        return Metadata(4000, 3000, datetime.now(), datetime.now().astimezone(), 48.85, 2.35, "Canon EOS R6"), {}


def create_tiny_registry(settings):
    """The real versions, without keywords and verification, which need a real `search` embedding."""
    registry = ModelRegistry(settings)
    derivations = {derivation.kind: derivation for derivation in registry.catalog.derivations}
    derivations["object"] = replace(derivations["object"], optional_models=())
    derivations["keyword"] = replace(
        derivations["keyword"], derive=lambda batch, _: [DerivedTags({}) for _ in batch], load_vocabulary=None
    )
    registry.catalog = replace(registry.catalog, derivations=tuple(derivations.values()))
    return registry


TINY_COMPONENTS = Components(
    create_registry=create_tiny_registry, create_engine=TinyEngine, create_decoders=InProcessDecoders
)
