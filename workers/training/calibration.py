"""Calibrates a backbone's activation ranges for int8 quantization."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from scenetag.pipeline.progress import track_progress
from scenetag.workers.models.backbones import EMBEDDING_SIDE, Backbone
from scenetag.workers.models.networks import Network
from scenetag.workers.runtimes.quantization import measure_ranges
from scenetag.workers.training.features import read_inputs, save_tensors

SAMPLE_SIZE = 64
BATCH_SIZE = 4


def calibrate_ranges(
    backbone: Backbone, photos: Sequence[Path], trunks_dir: Path | None, *, side: int = EMBEDDING_SIDE
) -> None:
    """Writes the file `backbone.ranges` from a random sample of `photos`."""
    sample = random.Random(0).sample(photos, min(SAMPLE_SIZE, len(photos)))
    pixels = torch.from_numpy(np.stack([read_inputs(photo, [side])[side] for photo in sample]))
    batches = track_progress(pixels.split(BATCH_SIZE), f"Calibrating {backbone.name}")
    save_tensors(backbone.ranges, measure_ranges(Network(backbone, trunks_dir), batches))
