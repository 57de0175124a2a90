"""The directory of a trained OverFeat ensemble."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scenetag.workers.models.backbones import DETR_RESNET, Backbone
from scenetag.workers.models.model_directory import ModelDirectory


class ObjectModelDirectory(ModelDirectory):
    kind = "objects"

    @staticmethod
    def get_backbones(path: Path, description: Mapping[str, Any]) -> list[Backbone]:
        return [DETR_RESNET]
