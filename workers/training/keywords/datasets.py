"""Photos with keyword labels, from a `labels.json` file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.pipeline.tags.vocabulary import Vocabulary
from scenetag.workers.models.checkpoints import compute_file_sha256
from scenetag.workers.training.scenes.datasets import read_scene_photos

LABELS_FILE = "labels.json"
HASH_DIGITS = 16


class PhotoLabels(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tags: list[str]
    # True of the photo, but not worth listing.
    minor_tags: list[str] = []
    # Whether the tags include every visible object of the detector's classes. Such photos train the verifier.
    lists_all_objects: bool = False


@dataclass(frozen=True)
class LabeledPhoto:
    path: Path
    labels: PhotoLabels


def read_json_records[Record](file: Path, adapter: TypeAdapter[dict[str, Record]]) -> dict[str, Record]:
    try:
        return adapter.validate_python(json.loads(file.read_bytes()))
    except ValidationError as error:
        detail = error.errors()[0]
        raise ScenetagError(f"{file}, at {'.'.join(map(str, detail['loc'])) or 'the top'}: {detail['msg']}.") from error
    except ValueError as error:
        raise ScenetagError(f"{file} is not valid JSON: {get_first_line(error)}.") from error


def read_labeled_photos(directories: Sequence[Path], labels_file: Path | None) -> list[LabeledPhoto]:
    """Reads `labels_file`, or else each directory's own labels.

    A key is a photo's path within its directory, or the first 16 hexadecimal digits of its SHA-256. Photos without
    labels are skipped, and so are copies.
    """
    adapter = TypeAdapter(dict[str, PhotoLabels])
    photos: dict[str, LabeledPhoto] = {}
    for directory in directories:
        labels_by_key = read_json_records(labels_file or directory / LABELS_FILE, adapter)
        for path in (photo.path for photo in read_scene_photos(directory)):
            digest = compute_file_sha256(path)[:HASH_DIGITS]
            if labels := labels_by_key.get(path.relative_to(directory).as_posix()) or labels_by_key.get(digest):
                photos.setdefault(digest, LabeledPhoto(path, labels))
    return [photos[digest] for digest in sorted(photos)]


def build_label_matrix(vocabulary: Vocabulary, photos: Sequence[LabeledPhoto]) -> tuple[np.ndarray, set[str]]:
    """Returns [photo, tag, (is true, is salient)], with ancestors added, and the names that the vocabulary lacks."""
    matrix = np.zeros((len(photos), len(vocabulary.tags), 2), bool)
    unknown_names = set()
    for row, photo in zip(matrix, photos, strict=True):
        for names, is_salient in ((photo.labels.minor_tags, False), (photo.labels.tags, True)):
            for name in names:
                if tag := vocabulary.find_tag(name):
                    row[[vocabulary.indices[item] for item in (tag, *vocabulary.ancestors[tag])]] = True, is_salient
                else:
                    unknown_names.add(name)
    return matrix, unknown_names
