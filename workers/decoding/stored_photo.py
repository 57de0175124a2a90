"""The return type of every format reader: a photo before color conversion and orientation."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from scenetag.workers.decoding.exif import Exif

# A reader calls this with the header's (width, height) before decoding. It raises if the size exceeds the limits.
SizeValidator = Callable[[tuple[int, int]], None]


@dataclass(frozen=True)
class StoredPhoto:
    # At reduced size, where the format allows that.
    pixels: Image.Image
    full_size: tuple[int, int]
    # The EXIF orientation that has not yet been applied to `pixels` and `full_size`.
    orientation: int
    exif: Exif
    icc_profile: bytes | None = None
    code_points: tuple[int, int] | None = None
