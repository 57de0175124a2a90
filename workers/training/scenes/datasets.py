"""Reads scene photos from disk: one directory per category, or unlabeled."""

import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.sources.file_names import has_photo_suffix
from scenetag.pipeline.tags.taxonomy import load_default_mapping


@dataclass(frozen=True)
class ScenePhoto:
    path: Path
    category: str  # Empty unless the photo's directory is named after a Places365 category.


def read_scene_photos(root: Path, *, limit: int | None = None, seed: int = 0) -> list[ScenePhoto]:
    """Samples the directories round-robin, so `limit` keeps all categories and a higher limit gives a superset."""
    directories: dict[Path, list[ScenePhoto]] = defaultdict(list)
    for path in sorted(root.rglob("*")):
        if has_photo_suffix(path.name):
            directories[path.parent].append(ScenePhoto(path, _parse_category(path.parent.relative_to(root))))
    if not directories:
        raise ScenetagError(f"There are no photos under {root}. Specify a directory that contains photos.")
    rng = random.Random(seed)
    for photos in directories.values():
        rng.shuffle(photos)
    return [photo for round_photos in zip_longest(*directories.values()) for photo in round_photos if photo][:limit]


def _parse_category(directory: Path) -> str:
    """Maps `desert-sand`, `desert/sand` and Places365's `d/desert/sand` to one category, and unknown names to ""."""
    name = "/".join(part for part in directory.parts if len(part) > 1).replace("-", "/")
    return name if name in load_default_mapping() else ""
