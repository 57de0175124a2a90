"""Decoding as Pillow's documentation shows it."""

import io

import pillow_heif
from PIL import Image, ImageOps

from scenetag.workers.decoding.inputs import resize_inputs

pillow_heif.register_heif_opener()


def open_upright(content, *, draft_side=None):
    image = Image.open(io.BytesIO(content))
    if draft_side:
        image.draft("RGB", (draft_side, draft_side))
    ImageOps.exif_transpose(image, in_place=True)
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_with_pillow(image, sides):
    """Resizes the full-size image once, to the largest side, and derives the smaller inputs from the result."""
    return resize_inputs(image.resize((max(sides),) * 2, Image.Resampling.BILINEAR), sides)
