"""Decodes a file's bytes to a reduced, upright sRGB image and its metadata."""

import re
import warnings
from collections.abc import Callable

from scenetag.pipeline.errors import UnreadablePhotoError, get_first_line
from scenetag.workers.decoding.formats import detect_format, explain_unknown_format
from scenetag.workers.decoding.normalization import MIN_SIDE, DecodedPhoto, normalize_photo
from scenetag.workers.decoding.raw import read_raw, read_tiff
from scenetag.workers.decoding.readers import read_avif, read_heif, read_jpeg, read_with_pillow

MAX_PIXELS = 300_000_000
# Even a one-row strip needs memory proportional to the width. Real panoramas are far narrower than this.
MAX_SIDE = 200_000

_REDUCING_READERS = {"JPEG": read_jpeg, "HEIF": read_heif, "TIFF": read_tiff, "RAW": read_raw}

# Pillow warns about malformed metadata, which never fails a photo and needs no action from the user.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode_photo(
    content: bytes, *, min_side: int = MIN_SIDE, before_decoding: Callable[[int], None] = lambda pixels: None
) -> DecodedPhoto:
    """Returns an image whose shorter side is `min_side` to 2 * `min_side` pixels; a smaller photo keeps its size.

    `before_decoding` receives the header's pixel count, and may block until memory is available. Raises
    UnreadablePhotoError.
    """
    format_name = detect_format(content)
    if format_name is None:
        raise UnreadablePhotoError(explain_unknown_format(content))

    def validate_size(size: tuple[int, int]) -> None:
        width, height = size
        if width * height > MAX_PIXELS or max(size) > MAX_SIDE:
            raise UnreadablePhotoError(
                f"the photo has {width:,} x {height:,} pixels, over the limit of "
                f"{MAX_PIXELS // 10**6} MP and {MAX_SIDE:,} on a side"
            )
        before_decoding(width * height)

    try:
        if reader := _REDUCING_READERS.get(format_name):
            stored = reader(content, validate_size, min_side)
        else:
            stored = (
                read_avif(content, validate_size)
                if format_name == "AVIF"
                else read_with_pillow(content, validate_size, format_name)
            )
        return normalize_photo(stored, min_side)
    except (UnreadablePhotoError, MemoryError):
        raise
    except Exception as error:  # Each decoder raises different exception types.
        if isinstance(error, EOFError) or re.search("truncated|not enough|end of file", str(error), re.IGNORECASE):
            raise UnreadablePhotoError(f"the {format_name} file is cut off, or part of its image is missing") from error
        detail = re.sub(r" ?<.*>|^b'|'$", "", get_first_line(error))
        raise UnreadablePhotoError(f"the {format_name} file is damaged or of an unsupported kind ({detail})") from error
