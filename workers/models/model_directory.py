"""A trained head on disk: `model.json` describes it and `weights.safetensors` holds its weights."""

import abc
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy

from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import HEADS_DIRECTORY, Backbone

DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"


class ModelDirectory(abc.ABC):
    """Each model's package has a subclass."""

    # Names the shipped directory, the `scenetag train` command and the setting `<kind>_model`.
    kind: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            description = json.loads((path / DESCRIPTION_FILE).read_bytes())
            self._weights = (path / WEIGHTS_FILE).read_bytes()
        except (OSError, ValueError) as error:
            raise ScenetagError(
                f"Cannot read the {self.kind} model in {path}: {get_first_line(error)}. "
                f"Name a directory that `scenetag train {self.kind}` wrote."
            ) from error
        if description.get("trunks") != [backbone.version for backbone in self.get_backbones(path, description)]:
            raise ScenetagError(
                f"{path} is not a {self.kind} model for this release's backbones. "
                f"Train one with `scenetag train {self.kind}`."
            )
        # Hashes the parsed description before conversion, so neither line endings nor a release change the version.
        digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode() + self._weights)
        self.version = f"{self.kind}-head-{digest.hexdigest()[:12]}"
        self.description = self.convert_description(description)

    @staticmethod
    @abc.abstractmethod
    def get_backbones(path: Path, description: Mapping[str, Any]) -> list[Backbone]:
        """Returns the backbones whose features the head reads."""

    @staticmethod
    def convert_description(description: dict[str, Any]) -> dict[str, Any]:
        """Converts the description that any release wrote to the current format."""
        return description

    @classmethod
    def load_shipped(cls) -> Self:
        return cls(HEADS_DIRECTORY / cls.kind)

    @classmethod
    def load_selected(cls, settings: Settings) -> Self:
        custom_path = getattr(settings, f"{cls.kind}_model", None)
        return cls(custom_path) if custom_path else cls.load_shipped()

    @classmethod
    def write(cls, path: Path, description: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> Self:
        path.mkdir(parents=True, exist_ok=True)
        half_precision = {name: np.ascontiguousarray(array, np.float16) for name, array in weights.items()}
        (path / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(half_precision))
        backbone_versions = [backbone.version for backbone in cls.get_backbones(path, description)]
        text = json.dumps({"kind": cls.kind, "trunks": backbone_versions, **description}, indent=1)
        (path / DESCRIPTION_FILE).write_text(text + "\n")
        return cls(path)

    def load_weights(self) -> dict[str, np.ndarray]:
        return {name: array.astype(np.float32) for name, array in safetensors.numpy.load(self._weights).items()}
