"""The directory of a trained scene head, which may include its own backbone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scenetag.workers.models.backbones import SIGLIP, WRN, Backbone, build_custom_backbone
from scenetag.workers.models.checkpoints import LocalWeights
from scenetag.workers.models.model_directory import ModelDirectory

BACKBONE_DIRECTORY = "trunk"


class SceneModelDirectory(ModelDirectory):
    kind = "scenes"

    @staticmethod
    def get_backbones(path: Path, description: Mapping[str, Any]) -> list[Backbone]:
        if custom := description.get("own_trunk"):
            weights = LocalWeights(path / BACKBONE_DIRECTORY, custom["sha256"])
            return [build_custom_backbone(custom["architecture"], weights), SIGLIP]
        return [WRN, SIGLIP]

    @staticmethod
    def convert_description(description: dict[str, Any]) -> dict[str, Any]:
        """A head from 0.1.0 has no `tempering`. A base and a slope of 0 leave its logits unchanged."""
        neutral = {ensemble: [0, 0] for ensemble in description["votes"]}
        return {**description, "tempering": neutral | description.get("tempering", {})}

    def get_scene_backbone(self) -> Backbone:
        return self.get_backbones(self.path, self.description)[0]
