"""Test photos: the samples packaged with scikit-image and scikit-learn, and synthetic images."""

import importlib.metadata
import io
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

SHARED = Path(__file__).resolve().parents[3] / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "photos").is_dir(), reason="needs the photos in ../shared")

_PACKAGED_SAMPLES = {
    "astronaut.png": ("scikit-image", "_skimage2/data/astronaut.png"),
    "cat.png": ("scikit-image", "_skimage2/data/chelsea.png"),
    "coffee.png": ("scikit-image", "_skimage2/data/coffee.png"),
    "motorcycle.png": ("scikit-image", "_skimage2/data/motorcycle_left.png"),
    "temple.jpg": ("scikit-learn", "sklearn/datasets/images/china.jpg"),
}
NAMES = list(_PACKAGED_SAMPLES)


# Maps upright pixels to the stored layout of each EXIF orientation, per the EXIF standard.
_ORIENTATION_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels[:, ::-1].swapaxes(0, 1),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: pixels[::-1].swapaxes(0, 1),
}

pillow_heif.register_heif_opener()


def read_sample(name):
    package, path = _PACKAGED_SAMPLES[name]
    return importlib.metadata.distribution(package).locate_file(path).read_bytes()


def open_sample(name):
    return Image.open(io.BytesIO(read_sample(name))).convert("RGB")


def encode_image(image, format_name="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def encode_with_orientation(upright, orientation, format_name="JPEG", **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(_ORIENTATION_TRANSFORMS[orientation](np.asarray(upright)))
    return encode_image(stored, format_name, exif=exif.tobytes(), **options)


def create_noise_image(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def upload_files(s3, bucket, files):
    client = s3.client()
    for key, content in files.items():
        client.put_object(Bucket=bucket, Key=key, Body=content)


def compute_pixel_difference(first, second):
    """Returns the mean absolute difference, from 0 to 255, after resizing `second` to the size of `first`."""
    return np.abs(np.asarray(first, float) - np.asarray(second.resize(first.size), float)).mean()
