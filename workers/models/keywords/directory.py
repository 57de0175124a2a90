"""The directory of a trained keyword head, which also holds its vocabulary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scenetag.workers.models.backbones import SIGLIP, Backbone
from scenetag.workers.models.model_directory import ModelDirectory

VOCABULARY_FILE = "vocabulary.txt"


class KeywordModelDirectory(ModelDirectory):
    kind = "keywords"

    @staticmethod
    def get_backbones(path: Path, description: Mapping[str, Any]) -> list[Backbone]:
        return [SIGLIP]
