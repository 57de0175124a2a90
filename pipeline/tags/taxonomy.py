"""Sift and Scene mapping: from Places365's categories to the words that people search for."""

import csv
import difflib
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.mapping_files import MAX_TAG_LENGTH, MappingFormat

DEFAULT_MAPPING_PATH = Path(__file__).with_name("scene_mapping.csv")
MIN_TAG_SCORE = 0.4
_MAPPING_FORMAT = MappingFormat("category", "tag", command="mapping")

# A sifted category's tag is the empty string.
SceneMapping = dict[str, str]


@functools.cache
def load_default_mapping() -> SceneMapping:
    with DEFAULT_MAPPING_PATH.open(encoding="utf-8", newline="") as file:
        return {row["category"]: row["tag"] for row in csv.DictReader(file)}


def compute_mapping_version(mapping: Mapping[str, str | None]) -> str:
    return "mapping-" + hashlib.sha256(json.dumps(mapping, sort_keys=True).encode()).hexdigest()[:8]


def sum_tag_probabilities(
    probabilities: np.ndarray, categories: Sequence[str], mapping: SceneMapping
) -> tuple[list[str], np.ndarray]:
    """Returns the tags, and the sums [photo, tag] of their categories' probabilities [photo, category]."""
    category_tags = [mapping[category] for category in categories]
    tag_indices = {tag: index for index, tag in enumerate(dict.fromkeys(category_tags))}
    totals = np.zeros((len(tag_indices), len(probabilities)))
    np.add.at(totals, [tag_indices[tag] for tag in category_tags], probabilities.T.astype(float))
    return [tag for tag in tag_indices if tag], totals[[tag != "" for tag in tag_indices]].T


def derive_scene_tags(
    probabilities: np.ndarray, categories: Sequence[str], mapping: SceneMapping, *, min_score: float = MIN_TAG_SCORE
) -> list[dict[str, float]]:
    """Returns, for each photo, the tags whose categories' probabilities sum to at least `min_score`."""
    tags, totals = sum_tag_probabilities(probabilities, categories, mapping)
    tags_by_photo: list[dict[str, float]] = [{} for _ in totals]
    for photo, tag in np.argwhere(totals >= min_score).tolist():
        tags_by_photo[photo][tags[tag]] = min(float(totals[photo, tag]), 1.0)
    return tags_by_photo


def write_mapping(mapping: SceneMapping, file: TextIO) -> None:
    _MAPPING_FORMAT.write_rows(mapping, file)


def read_mapping(path: Path) -> SceneMapping:
    """Parses a user's `category,tag` file, which may list any of the categories."""
    mapping: SceneMapping = {}
    for row in _MAPPING_FORMAT.read_rows(path):
        category, tag = row.key.replace(" ", "_"), row.value
        if row.has_extra_cells:
            problem = "it has more cells than the header. A category takes one tag"
        elif category not in load_default_mapping():
            suggestions = difflib.get_close_matches(category, load_default_mapping(), n=1)
            problem = f"{category!r} is not a Places365 category" + "".join(
                f" (did you mean {name}?)" for name in suggestions
            )
        elif tag is None:
            problem = f"there is no tag cell. To sift the category, write `{category}{row.delimiter}`"
        elif len(tag) > MAX_TAG_LENGTH or "\0" in tag:
            problem = f"a tag is plain text of at most {MAX_TAG_LENGTH} characters"
        elif mapping.setdefault(category, tag) != tag:
            problem = f"{category} already has the tag {mapping[category]!r}. Keep one of the two lines"
        else:
            continue
        raise ScenetagError(f"{path}, line {row.line_number}: {problem}.")
    return mapping
