"""`python -m scenetag.workers.training.ranges DIRECTORY...` regenerates the shipped int8 activation ranges."""

import sys
from pathlib import Path

from scenetag.pipeline.settings import load_settings
from scenetag.workers.models.backbones import DETR_RESNET, EMBEDDING_SIDE, SIGLIP, WRN
from scenetag.workers.training.calibration import SAMPLE_SIZE, calibrate_ranges
from scenetag.workers.training.scenes.datasets import read_scene_photos

if __name__ == "__main__":
    paths = [
        photo.path for directory in sys.argv[1:] for photo in read_scene_photos(Path(directory), limit=SAMPLE_SIZE)
    ]
    for shipped_backbone, shipped_side in ((WRN, EMBEDDING_SIDE), (SIGLIP, EMBEDDING_SIDE), (DETR_RESNET, 384)):
        calibrate_ranges(shipped_backbone, paths, load_settings().trunks_dir, side=shipped_side)
