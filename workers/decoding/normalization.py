"""Converts decoded pixels to a reduced, upright sRGB image.

Unlike `decode`, importing this module changes none of Pillow's global limits, so it is safe in a caller's process.
"""

from dataclasses import dataclass

from PIL import Image

from scenetag.pipeline.errors import UnreadablePhotoError, get_first_line
from scenetag.pipeline.records import Metadata
from scenetag.workers.decoding.color import convert_to_srgb, shrink_image
from scenetag.workers.decoding.exif import Exif
from scenetag.workers.decoding.stored_photo import StoredPhoto

# The same for every selection of models. A 12 MP JPEG decoded at 1/8 scale is just above it.
MIN_SIDE = 360

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class DecodedPhoto:
    image: Image.Image
    metadata: Metadata


def normalize_photo(stored: StoredPhoto, min_side: int) -> DecodedPhoto:
    image = convert_to_srgb(shrink_image(stored.pixels, min_side), stored.icc_profile, stored.code_points)
    width, height = stored.full_size
    if stored.orientation in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[stored.orientation])
        width, height = (height, width) if stored.orientation >= 5 else (width, height)
    return DecodedPhoto(image, stored.exif.build_metadata(width, height))


def convert_pillow_image(image: Image.Image) -> DecodedPhoto:
    """Accepts any mode, applies the EXIF orientation and ICC profile, and leaves the pixels of `image` unchanged."""
    try:
        image.load()  # First, because loading a TIFF applies and removes its orientation.
        if 0 in image.size:
            raise ValueError("it has no pixels")
        exif = Exif.parse_tags(image)
        # Pillow converts premultiplied alpha only to its straight counterpart.
        pixels = image.convert(image.mode.upper()) if image.mode in ("La", "RGBa") else image
        stored = StoredPhoto(pixels, image.size, exif.orientation, exif, image.info.get("icc_profile"))
        return normalize_photo(stored, MIN_SIDE)
    except MemoryError:
        raise
    except Exception as error:  # Each Pillow plugin raises different exception types.
        raise UnreadablePhotoError(f"the Pillow image cannot be read ({get_first_line(error)})") from error
