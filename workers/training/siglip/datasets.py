"""Photos with captions, from a COCO JSON file."""

import json
from collections import defaultdict
from pathlib import Path

from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.workers.training.objects.datasets import find_coco_photo_directory


def read_captions(path: Path, *, limit: int | None = None) -> dict[Path, list[str]]:
    """`path` is the JSON file, or a directory that contains `annotations.json` or is next to `DIRECTORY.json`."""
    candidates = (path, path / "annotations.json", Path(f"{path.absolute()}.json"))
    if not (file := next((candidate for candidate in candidates if candidate.is_file()), None)):
        raise ScenetagError(f"There is no COCO JSON file at or beside {path}. Specify a file with captions.")
    directory = find_coco_photo_directory(file)
    captions: dict[Path, list[str]] = defaultdict(list)
    try:
        coco = json.loads(file.read_bytes())
        photos = {image["id"]: directory / image["file_name"] for image in coco["images"]}
        for entry in coco.get("captions") or coco["annotations"]:
            captions[photos[entry["image_id"]]].append(str(entry["caption"]))
    except (ValueError, KeyError, TypeError) as error:
        raise ScenetagError(f"{file} does not hold COCO captions ({get_first_line(error)}).") from error
    if not captions:
        raise ScenetagError(f"{file} holds no captions.")
    return dict(sorted(captions.items())[:limit])
