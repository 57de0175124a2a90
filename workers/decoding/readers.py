"""Readers for the formats other than camera RAW."""

import contextlib
import dataclasses
import io
import re
import struct

import simplejpeg
from PIL import Image, JpegImagePlugin, PngImagePlugin
from pillow_heif import HeifImage, HeifImageFile

from scenetag.workers.decoding.color import shrink_strips
from scenetag.workers.decoding.exif import Exif
from scenetag.workers.decoding.stored_photo import SizeValidator, StoredPhoto

END_OF_IMAGE = b"\xff\xd9"
# Exceeds the number of bytes that libjpeg reads past the last pixel.
READ_AHEAD_BYTES = 16
HEADER_BYTES = 65_536

# `validate_size` enforces the pixel limit instead. Pillow's default limit is below a 200 MP phone photo.
Image.MAX_IMAGE_PIXELS = None
# Photoshop's metadata can exceed the default of 1 MB, which would fail the photo.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def read_jpeg(content: bytes, validate_size: SizeValidator, min_side: int) -> StoredPhoto:
    # Trailing zeros from an interrupted copy would decode as pixels. If the end marker is missing, it is appended after
    # READ_AHEAD_BYTES of padding.
    content = content.rstrip(b"\0")
    has_end_marker = content.endswith(END_OF_IMAGE)
    file = io.BytesIO(content if has_end_marker else content + bytes(READ_AHEAD_BYTES) + END_OF_IMAGE)
    # Image.open would also parse the index of additional images, such as gain maps. Only the first image is needed.
    image = JpegImagePlugin.JpegImageFile(file)
    size, exif = image.size, Exif.parse_tags(image)
    validate_size(size)
    image.draft(None, (min_side, min_side))
    pixels: Image.Image = image
    try:
        # Pillow suppresses libjpeg's warnings, which are the only sign of truncated image data.
        decoded = simplejpeg.decode_jpeg(file.getvalue(), min_width=image.width, min_height=image.height)
        if image.mode == "RGB":
            pixels = Image.fromarray(decoded)
    except ValueError as warning:
        if re.search("premature end|marker 0xd9 instead", str(warning), re.IGNORECASE):
            raise EOFError from warning
        # Only the first warning is reported, so a harmless one can hide truncation. With the end marker overwritten,
        # Pillow raises on truncated data; but it cannot decode any progressive JPEG without the marker.
        if "before marker 0xd9" not in str(warning) and not (has_end_marker and image.info.get("progressive")):
            file.seek(-len(END_OF_IMAGE), io.SEEK_END)
            file.write(bytes(READ_AHEAD_BYTES))
    pixels.load()
    return StoredPhoto(pixels, size, exif.orientation, exif, image.info.get("icc_profile"))


def read_heif(content: bytes, validate_size: SizeValidator, min_side: int) -> StoredPhoto:
    require_complete_boxes(content)
    # libheif would decode zeros from an interrupted copy as black tiles. Valid metadata padding is shorter than this.
    if content.endswith(bytes(HEADER_BYTES)):
        require_complete_boxes(content.rstrip(b"\0") + bytes(HEADER_BYTES))
    image = HeifImageFile(io.BytesIO(content))
    size = image.size
    validate_size(size)
    # libheif applies the container's rotation. EXIF usually duplicates it, so EXIF applies only if the container has
    # none.
    frame = image._heif_file[image.tell()]  # type: ignore[index]
    transformations = frame._c_image.transformations
    is_transformed = any(
        transformation[0] == "imir" or (transformation[0] == "irot" and transformation[1])
        for transformation in transformations
    )
    orientation = 1 if is_transformed else image.info.get("original_orientation") or 1
    exif = Exif.parse_tags(image)
    has_preview = image.draft(None, (min_side, min_side))
    pixels = image if has_preview else _shrink_heif(content, frame, min_side)
    nclx = image.info.get("nclx_profile")
    code_points = (nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None
    return StoredPhoto(pixels, size, orientation, exif, image.info.get("icc_profile"), code_points)


def _shrink_heif(content: bytes, frame: HeifImage, min_side: int) -> Image.Image:
    if frame.info.get("tiling") and not frame.has_alpha:
        with contextlib.suppress(Exception):  # An unsupported or corrupt grid falls back to libheif.
            # Imported lazily: FFmpeg is large, and only tiled photos need it.
            from scenetag.workers.decoding.heif_tiles import shrink_tiles

            return shrink_tiles(content, frame.info, frame._c_image.transformations, min_side)

    def read_strip(top: int, bottom: int) -> Image.Image:
        """Reads from libheif's buffer directly, because loading the image would copy all of it."""
        rows = frame.data[top * frame.stride :]
        return Image.frombytes(frame.mode, (frame.size[0], bottom - top), rows, "raw", frame.mode, frame.stride)

    return shrink_strips(read_strip, frame.size, min_side)


def read_with_pillow(content: bytes, validate_size: SizeValidator, format_name: str) -> StoredPhoto:
    image = Image.open(io.BytesIO(content), formats=[format_name])
    validate_size(image.size)
    # load() releases the file that holds a TIFF's tags.
    exif = Exif.parse_tags(image) if format_name == "TIFF" else None
    image.load()
    exif = exif or Exif.parse_tags(image)
    orientation = 1 if format_name == "TIFF" else exif.orientation  # Pillow applies a TIFF's orientation.
    return StoredPhoto(image, image.size, orientation, exif, image.info.get("icc_profile"))


def read_avif(content: bytes, validate_size: SizeValidator) -> StoredPhoto:
    try:
        stored = read_with_pillow(content, validate_size, "AVIF")
    except (OSError, RuntimeError, SyntaxError, ValueError, struct.error):
        # Corrupt EXIF fails the whole file. Renaming the item's type makes the decoder ignore it.
        stored = read_with_pillow(content.replace(b"\0\0Exif", b"\0\0none", 1), validate_size, "AVIF")
    # Pillow does not expose the `colr` box.
    color = re.search(rb"colrnclx\0(.)\0(.)", content[:HEADER_BYTES], re.DOTALL)
    return dataclasses.replace(stored, code_points=(ord(color[1]), ord(color[2])) if color else None)


def require_complete_boxes(content: bytes) -> None:
    """Raises EOFError if a HEIF or CR3 file is truncated, which an intact preview near its start would hide."""
    position = 0
    while position + 8 <= len(content):
        length, box_type = int.from_bytes(content[position : position + 4]), content[position + 4 : position + 8]
        if length == 1:
            length = int.from_bytes(content[position + 8 : position + 16])
        position += length
        if position > len(content):
            raise EOFError
        if box_type == b"mdat" or length < 8:  # A vendor trailer of unknown layout may follow the image data.
            return
