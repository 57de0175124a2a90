"""Generates the benchmark's photos: seeded variations of a few real ones, cached between runs."""

import functools
import hashlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageEnhance, ImageFilter, ImageOps

from scenetag.pipeline.cores import count_usable_cores
from scenetag.pipeline.errors import UnreadablePhotoError
from scenetag.pipeline.sources.file_names import has_photo_suffix
from scenetag.workers.decoding.decode import decode_photo
from tests.support import samples

# Increment this when a code change alters the generated photos.
GENERATOR_VERSION = 1
MAX_ORIGINALS, ORIGINAL_SIDE = 100, 480
LARGE, SMALL = (4032, 3024), (640, 480)
JPEG_QUALITY = 92
# In 8-bit levels. These values give a 12 MP JPEG of about 3 MB.
TEXTURE_STRENGTH, SENSOR_NOISE = 0.5, 2.0
# HEVC takes seconds to encode, so HEIC files repeat this many pictures and differ in their EXIF.
HEIC_PICTURES = 2
HEIC_OPTIONS = {"quality": 50, "tile_size": 512, "enc_params": {"preset": "superfast"}}


@dataclass(frozen=True)
class Kind:
    name: str
    size: tuple[int, int] = LARGE
    suffix: str = "jpg"
    thumbnails: tuple[int, ...] = ()


JPEG_12MP = Kind("jpeg-12mp")
JPEG_640PX = Kind("jpeg-640px", SMALL)
HEIC = Kind("heic", suffix="heic")
HEIC_320 = Kind("heic-thumbnail-320", suffix="heic", thumbnails=(320,))
HEIC_512 = Kind("heic-thumbnail-512", suffix="heic", thumbnails=(512,))


class Library:
    def __init__(self, directory, cache):
        """Uses the photos under `directory` as originals, or the test samples if it is None."""
        self._contents = list(_sample_photos(directory) if directory else map(samples.read_sample, samples.NAMES))
        digest = hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in self._contents))
        self._directory = cache / f"photos-{GENERATOR_VERSION}-{digest.hexdigest()[:12]}"

    def generate_photos(self, kind, count):
        directory = self._directory / kind.name
        directory.mkdir(parents=True, exist_ok=True)
        paths = [directory / f"{index:06}.{kind.suffix}" for index in range(count)]

        def write_photo(index):
            if kind.suffix == "heic" and index >= HEIC_PICTURES:
                first = paths[index % HEIC_PICTURES].read_bytes()
                content = first.replace(_format_serial(index % HEIC_PICTURES).encode(), _format_serial(index).encode())
            else:
                content = self._encode_photo(kind, index)
            temporary_path = paths[index].with_suffix(".partial")
            temporary_path.write_bytes(content)
            temporary_path.rename(paths[index])

        if missing := [index for index, path in enumerate(paths) if not path.exists()]:
            print(f"Making {len(missing)} {kind.name} photos in {directory}, once.", file=sys.stderr)
            with ThreadPoolExecutor(1 if kind.suffix == "heic" else count_usable_cores()) as executor:
                write_photo(missing[0])  # Runs first, to populate the cached properties.
                list(executor.map(write_photo, missing[1:]))
        return paths

    def _encode_photo(self, kind, index):
        rng = random.Random(index)
        original = self._originals[index % len(self._originals)]
        center = (rng.random(), rng.random())
        image = ImageOps.fit(original, SMALL, bleed=rng.uniform(0, 0.1), centering=center)
        image = ImageOps.mirror(image) if rng.random() < 0.5 else image
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Color):
            image = enhancer(image).enhance(rng.uniform(0.85, 1.15))
        if kind.size == LARGE:
            detail = ImageChops.offset(self._fine_detail, *map(rng.randrange, LARGE))
            image = ImageChops.add(image.resize(LARGE, Image.Resampling.BILINEAR), detail, offset=-128)
        exif = Image.Exif()
        exif.update({ExifTags.Base.Make: "Benchmark", ExifTags.Base.Orientation: 1})
        exif.get_ifd(ExifTags.IFD.Exif).update(
            {
                ExifTags.Base.DateTimeOriginal: "2024:06:05 14:30:00",
                ExifTags.Base.BodySerialNumber: _format_serial(index),
            }
        )
        if kind.suffix == "heic":
            return samples.encode_image(
                image, "HEIF", exif=exif.tobytes(), thumbnails=[*kind.thumbnails], **HEIC_OPTIONS
            )
        return samples.encode_image(image, exif=exif.tobytes(), quality=JPEG_QUALITY)

    @functools.cached_property
    def _originals(self):
        originals = []
        for content in self._contents:
            try:
                originals.append(decode_photo(content, min_side=ORIGINAL_SIDE).image)
            except UnreadablePhotoError:
                continue
        return originals or sys.exit("The directory has no readable photo.")

    @functools.cached_property
    def _fine_detail(self):
        """Texture and noise centered on 128. An upscaled image lacks them, and they dominate a real file's size."""
        rng, mosaic = random.Random(0), Image.new("RGB", LARGE)
        for top in range(0, LARGE[1], SMALL[1]):
            for left in range(0, LARGE[0], SMALL[0]):
                mosaic.paste(ImageOps.fit(rng.choice(self._originals), SMALL), (left, top))
        texture = np.asarray(mosaic, np.float32) - np.asarray(mosaic.filter(ImageFilter.BoxBlur(2)))
        noise = np.random.default_rng(0).standard_normal((*LARGE[::-1], 1), np.float32)
        return Image.fromarray((128.5 + TEXTURE_STRENGTH * texture + SENSOR_NOISE * noise).clip(0, 255).astype("u1"))


def _format_serial(index):
    return f"serial-{index:08}"


def _sample_photos(directory):
    paths = sorted(path for path in directory.rglob("*") if has_photo_suffix(path.name) and path.is_file())
    return (path.read_bytes() for path in random.Random(0).sample(paths, min(len(paths), MAX_ORIGINALS)))
