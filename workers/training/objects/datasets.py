"""Reads object detection datasets: COCO JSON, PASCAL VOC, or a directory of unlabeled photos."""

import contextlib
import json
import math
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from xml.etree import ElementTree

from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.workers.training.scenes.datasets import read_scene_photos

VOC_TO_COCO = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


@dataclass(frozen=True)
class Box:
    label: str
    corners: tuple[float, ...]  # x0, y0, x1, y1, from 0 to 1
    # A crowd, a `difficult` object or a low-confidence label: neither a positive nor a negative example.
    ignored: bool = False

    @property
    def area(self) -> float:
        x0, y0, x1, y1 = self.corners
        return (x1 - x0) * (y1 - y0)

    def flip_horizontally(self) -> "Box":
        x0, y0, x1, y1 = self.corners
        return Box(self.label, (1 - x1, y0, 1 - x0, y1), self.ignored)


@dataclass
class ObjectPhoto:
    path: Path
    boxes: list[Box] = field(default_factory=list)


@dataclass
class ObjectSet:
    name: str
    # The classes that this dataset annotates. Its photos may contain unannotated objects of other classes.
    classes: list[str]
    photos: list[ObjectPhoto]


def read_object_set(path: Path, *, limit: int | None = None, seed: int = 0) -> ObjectSet:
    coco = path if path.is_file() else path / "annotations.json"
    if coco.is_file():
        with _translate_parse_errors(coco):
            dataset = _read_coco(coco)
    elif (path / "Annotations").is_dir():
        photos = [_read_voc(file) for file in sorted(path.glob("Annotations/*.[xX][mM][lL]"))]
        dataset = ObjectSet("", sorted({box.label for photo in photos for box in photo.boxes}), photos)
    else:
        dataset = ObjectSet("", [], [ObjectPhoto(photo.path) for photo in read_scene_photos(path)])
    if not dataset.photos:
        raise ScenetagError(f"{path} lists no photos.")
    if missing := next((photo.path for photo in dataset.photos if not photo.path.is_file()), None):
        raise ScenetagError(f"{path} names {missing}, which does not exist.")
    photos = dataset.photos if limit is None else _interleave_by_class(dataset.photos, seed)[:limit]
    return ObjectSet(path.resolve().name, dataset.classes, photos)


def find_coco_photo_directory(file: Path) -> Path:
    return next(
        (candidate for candidate in (file.parent / "images", file.with_suffix("")) if candidate.is_dir()), file.parent
    )


def _read_coco(file: Path) -> ObjectSet:
    coco = json.loads(file.read_bytes())
    directory = find_coco_photo_directory(file)
    names = {category["id"]: _normalize_class_name(category["name"]) for category in coco["categories"]}
    images = {image["id"]: image for image in coco["images"]}
    photos = {key: ObjectPhoto(directory / image["file_name"]) for key, image in images.items()}
    for entry in coco["annotations"]:
        image = images[entry["image_id"]]
        x, y, width, height = map(float, entry["bbox"])
        corners = _normalize_corners((x, y, x + width, y + height), float(image["width"]), float(image["height"]))
        photos[entry["image_id"]].boxes.append(Box(names[entry["category_id"]], corners, bool(entry.get("iscrowd"))))
    return ObjectSet("", list(names.values()), list(photos.values()))


def _read_voc(file: Path) -> ObjectPhoto:
    photo = ObjectPhoto(file.parents[1] / "JPEGImages" / f"{file.stem}.jpg")
    with _translate_parse_errors(file):
        annotation = ElementTree.parse(file)
        width, height = (float(annotation.findtext(f"size/{side}", "")) for side in ("width", "height"))
        for entry in annotation.findall("object"):
            x0, y0, x1, y1 = (float(entry.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax"))
            name = _normalize_class_name(entry.findtext("name"))
            corners = _normalize_corners((x0 - 1, y0 - 1, x1, y1), width, height)  # VOC coordinates are 1-based.
            photo.boxes.append(Box(VOC_TO_COCO.get(name, name), corners, entry.findtext("difficult") == "1"))
    return photo


@contextlib.contextmanager
def _translate_parse_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, ZeroDivisionError, ElementTree.ParseError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else get_first_line(error)
        raise ScenetagError(f"{file} is not valid COCO or VOC: {cause}.") from error


def _normalize_class_name(raw_name: object) -> str:
    name = " ".join(unicodedata.normalize("NFC", raw_name).split()) if isinstance(raw_name, str) else ""
    if not name or "\0" in name:
        raise ValueError(f"{raw_name!r} is not a valid class name")
    return name


def _normalize_corners(pixels: tuple[float, ...], width: float, height: float) -> tuple[float, ...]:
    if not all(map(math.isfinite, (*pixels, width, height))):
        raise ValueError(f"the box {pixels} in a photo of {width} x {height} has a non-finite value")
    return tuple(edge / side for edge, side in zip(pixels, (width, height, width, height), strict=True))


def _interleave_by_class(photos: list[ObjectPhoto], seed: int) -> list[ObjectPhoto]:
    """Orders photos round-robin by class, so that a limit removes the fewest photos of rare classes."""
    by_class: dict[str, list[ObjectPhoto]] = defaultdict(list)
    for photo in random.Random(seed).sample(photos, len(photos)):
        for label in sorted({box.label for box in photo.boxes if not box.ignored}) or [""]:
            by_class[label].append(photo)
    return list(
        {
            photo.path: photo for round_photos in zip_longest(*by_class.values()) for photo in round_photos if photo
        }.values()
    )
