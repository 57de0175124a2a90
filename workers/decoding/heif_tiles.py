"""Decodes a tiled HEIC, as phones write it, with FFmpeg, whose HEVC decoder is faster than libheif's.

Each tile is downscaled before color conversion, so the full-size image is never held in memory.
"""

import io
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import av
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from PIL import Image

# Keyed by ITU-T H.273 code point; 2 means unspecified.
_MATRICES = {1: Colorspace.ITU709, 9: Colorspace.BT2020, **dict.fromkeys((2, 5, 6), Colorspace.ITU601)}
_SCALING = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_TRANSPOSE_BY_TRANSFORMATION = {
    ("irot", 90): Image.Transpose.ROTATE_90,
    ("irot", 180): Image.Transpose.ROTATE_180,
    ("irot", 270): Image.Transpose.ROTATE_270,
    ("imir", 0): Image.Transpose.FLIP_TOP_BOTTOM,
    ("imir", 1): Image.Transpose.FLIP_LEFT_RIGHT,
}


def shrink_tiles(
    content: bytes, info: dict[str, Any], transformations: Sequence[tuple[Any, ...]], min_side: int
) -> Image.Image:
    """`info` and `transformations` come from pillow-heif. An unsupported or corrupt grid may raise any exception."""
    transposes = [
        _TRANSPOSE_BY_TRANSFORMATION[transformation]
        for transformation in transformations
        if transformation != ("irot", 0)
    ]
    # pillow-heif reports the grid's dimensions after rotation.
    swaps_axes = (
        sum(transpose in (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270) for transpose in transposes) % 2
    )
    (columns, rows), tile_size, size = (
        [info["tiling"][name] for name in (names[::-1] if swaps_axes else names)]
        for names in (("num_columns", "num_rows"), ("tile_width", "tile_height"), ("image_width", "image_height"))
    )
    factor = max(n for n in range(1, max(1, min(size) // min_side) + 1) if math.gcd(*tile_size) % n == 0)
    width, height = (side // factor for side in tile_size)
    reduced = Image.new("RGB", (max(1, size[0] // factor), max(1, size[1] // factor)))
    color, reformatter = info.get("nclx_profile"), VideoReformatter()
    for index, tile in zip(range(columns * rows), _decode_tiles(content, tile_size), strict=True):
        full_range = color["full_range_flag"] if color else tile.color_range == ColorRange.JPEG
        pixels = reformatter.reformat(
            tile,
            width,
            height,
            "rgb24",
            src_colorspace=_MATRICES[color["matrix_coefficients"] if color else tile.colorspace],
            src_color_range=ColorRange.JPEG if full_range else ColorRange.MPEG,
            dst_color_range=ColorRange.JPEG,
            interpolation=_SCALING,
            threads=1,
        )
        reduced.paste(Image.fromarray(pixels.to_ndarray()), (index % columns * width, index // columns * height))
    for transpose in transposes:
        reduced = reduced.transpose(transpose)
    return reduced


def _decode_tiles(content: bytes, size: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Yields the tiles in row-major order. FFmpeg exposes each tile as a stream with one packet."""
    limits = {"codec_whitelist": "hevc", "max_pixels": str(2 * math.prod(size))}
    with av.open(io.BytesIO(content), "r", format="mov", options=limits) as container:
        packets = {packet.stream.id: packet for packet in container.demux() if packet.stream and packet.size}
        parameters = {stream.id: stream.codec_context.extradata for stream in container.streams.video}
    decoder = None
    for item_id in _parse_tile_item_ids(content):
        if decoder is None or decoder.extradata != parameters[item_id]:
            decoder = av.CodecContext.create("hevc", "r")
            decoder.extradata, decoder.thread_count = parameters[item_id], 1
            decoder.options = {"err_detect": "explode", **limits}
        (tile,) = decoder.decode(packets[item_id]) + decoder.decode(None)
        decoder.flush_buffers()
        if tile.is_corrupt or [tile.width, tile.height] != list(size):
            raise ValueError("a tile is damaged")
        yield tile


def _parse_tile_item_ids(content: bytes) -> tuple[int, ...]:
    """Returns the IDs of the primary item's tiles, in order. Neither PyAV nor pillow-heif exposes them."""
    (primary,) = re.findall(rb"\0\0\0\x0epitm\0\0\0\0(..)", content, re.DOTALL)
    (references,) = re.finditer(b"dimg" + re.escape(primary) + b"(..)", content, re.DOTALL)
    return struct.unpack_from(f">{int.from_bytes(references[1])}H", content, references.end())
