"""Reads camera RAW with LibRaw: the embedded preview if it is large enough, otherwise the sensor data."""

import contextlib
import dataclasses
import io

import numpy as np
import rawpy
from PIL import ExifTags, Image, TiffImagePlugin

from scenetag.workers.decoding.exif import Exif
from scenetag.workers.decoding.readers import HEADER_BYTES, read_jpeg, read_with_pillow, require_complete_boxes
from scenetag.workers.decoding.stored_photo import SizeValidator, StoredPhoto

Tag = ExifTags.Base

SENSOR_MOSAIC = 32_803
MAX_PIXELS_PER_BYTE = 50
_ORIENTATION_BY_FLIP = {0: 1, 1: 2, 2: 4, 3: 3, 4: 5, 5: 8, 6: 6, 7: 7}


def read_tiff(content: bytes, validate_size: SizeValidator, min_side: int) -> StoredPhoto:
    """Dispatches to `read_raw` for a TIFF-based RAW file, whose first image is only a thumbnail."""
    tags = Exif.parse_tags(content).main
    is_cr2 = content[8:10] == b"CR"
    if is_cr2 or Tag.DNGVersion in tags or tags.get(Tag.PhotometricInterpretation) == SENSOR_MOSAIC:
        return read_raw(content, validate_size, min_side)
    if Tag.SubIFDs in tags and Tag.Make in tags:
        # A TIFF saved by an editor can also have both tags.
        with contextlib.suppress(rawpy.LibRawFileUnsupportedError):
            return read_raw(content, validate_size, min_side)
    return read_with_pillow(content, validate_size, "TIFF")


def read_raw(content: bytes, validate_size: SizeValidator, min_side: int) -> StoredPhoto:
    if content[4:8] == b"ftyp":
        require_complete_boxes(content)
    elif content.startswith((b"II*", b"MM\0*")):
        _require_complete_strips(content)
    with rawpy.imread(io.BytesIO(content)) as raw:
        sizes = raw.sizes
        size = (sizes.crop_width or sizes.width, sizes.crop_height or sizes.height)
        validate_size(size)
        stored = _read_preview(raw, validate_size, min_side)
        if stored is None or min(stored.pixels.size) < min(min_side, *size):
            if len(content) * MAX_PIXELS_PER_BYTE < size[0] * size[1]:
                raise EOFError  # LibRaw would silently fill in the missing data.
            developed = raw.postprocess(half_size=True, use_camera_wb=True, user_flip=0)
            stored = StoredPhoto(Image.fromarray(developed.squeeze()), size, 1, stored.exif if stored else Exif())
    exif = _read_container_exif(content)
    return dataclasses.replace(
        stored,
        full_size=size,
        orientation=_ORIENTATION_BY_FLIP.get(sizes.flip, 1),
        exif=exif if exif.details else stored.exif if stored.exif.main else exif,
    )


def _require_complete_strips(content: bytes) -> None:
    """Raises EOFError if any strip or tile ends past the end of the file, which an intact preview would hide."""
    file = io.BytesIO(content)
    directory = TiffImagePlugin.ImageFileDirectory_v2(content[:8])
    pending_offsets, visited_offsets = {directory.next}, {0}
    while pending_offsets := pending_offsets - visited_offsets:
        visited_offsets.add(offset := pending_offsets.pop())
        file.seek(offset)
        directory.load(file)
        for starts, lengths in ((Tag.StripOffsets, Tag.StripByteCounts), (Tag.TileOffsets, Tag.TileByteCounts)):
            if any(
                sum(part) > len(content)
                for part in zip(directory.get(starts, ()), directory.get(lengths, ()), strict=False)
            ):
                raise EOFError
        pending_offsets |= {directory.next, *np.atleast_1d(directory.get(Tag.SubIFDs, 0)).tolist()}


def _read_preview(raw: rawpy.RawPy, validate_size: SizeValidator, min_side: int) -> StoredPhoto | None:
    with contextlib.suppress(rawpy.LibRawError, OSError, SyntaxError, EOFError):
        preview = raw.extract_thumb().data
        if isinstance(preview, bytes):
            return read_jpeg(preview, validate_size, min_side)
        return StoredPhoto(Image.fromarray(preview.squeeze()), (preview.shape[1], preview.shape[0]), 1, Exif())
    return None


def _read_container_exif(content: bytes) -> Exif:
    if content[4:8] == b"ftyp":
        # CR3 stores each EXIF directory in a separate box, in TIFF layout.
        header = content[: 4 * HEADER_BYTES]
        return Exif(*(Exif.parse_tags(header.partition(box)[2]).main for box in (b"CMT1", b"CMT2", b"CMT4")))
    # Olympus and Panasonic files differ from TIFF only in the magic number.
    return Exif.parse_tags((b"II*\0" if content.startswith(b"II") else b"MM\0*") + content[4:])
