"""Tag groups: indoor and outdoor for scenes, and animal, vehicle, food and others for objects."""

import csv
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from scenetag.pipeline.tags.taxonomy import DEFAULT_MAPPING_PATH, derive_scene_tags

MIN_SCENE_GROUP_SCORE = 0.7

_OBJECT_GROUPS = {
    "animal": "bear,bird,cat,cow,dog,elephant,giraffe,horse,sheep,zebra",
    "vehicle": "airplane,bicycle,boat,bus,car,motorcycle,train,truck",
    "food": "apple,banana,broccoli,cake,carrot,donut,hot dog,orange,pizza,sandwich",
    "furniture": "bed,bench,chair,couch,dining table",
    "electronics": "cell phone,keyboard,laptop,mouse,remote,tv",
    "sports gear": "baseball bat,baseball glove,frisbee,kite,skateboard,skis,snowboard,sports ball,surfboard,"
    "tennis racket",
}
GROUP_OF_OBJECT = {label: group for group, labels in _OBJECT_GROUPS.items() for label in labels.split(",")}


@functools.cache
def load_category_groups() -> dict[str, str]:
    """Returns `indoor` or `outdoor` by category, from Places365's hierarchy, or "" if it may be either."""
    with DEFAULT_MAPPING_PATH.open(encoding="utf-8", newline="") as file:
        return {row["category"]: row["group"] for row in csv.DictReader(file)}


def derive_scene_groups(probabilities: np.ndarray, categories: Sequence[str]) -> list[dict[str, float]]:
    """Sifted categories count too, so a photo with no scene tag can still be in a group."""
    return derive_scene_tags(probabilities, categories, load_category_groups(), min_score=MIN_SCENE_GROUP_SCORE)


def derive_object_groups(tags: Mapping[str, float]) -> dict[str, float]:
    """Returns each group with the maximum score of its tags."""
    ascending = sorted(tags.items(), key=lambda pair: pair[1])
    return {GROUP_OF_OBJECT[tag]: score for tag, score in ascending if tag in GROUP_OF_OBJECT}
