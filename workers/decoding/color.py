"""Converts any pixel format and color space to a reduced 8-bit sRGB image."""

import contextlib
import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, ImageCms

STRIP_PIXELS = 4_000_000
TRANSFORM_CACHE_SIZE = 4

# ITU-T H.273 code points, which identify the color space of a HEIF or AVIF file that has no ICC profile.
PQ, HLG = 16, 18
_TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # Rec. 2020
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
# Diffuse white, as a fraction of each transfer curve's peak (ITU-R BT.2408).
PQ_WHITE, HLG_WHITE = 203 / 10_000, 0.265
HIGHLIGHT_KNEE = 0.6


def shrink_image(image: Image.Image, min_side: int) -> Image.Image:
    """Returns opaque 8-bit pixels, reduced by the largest integer factor that keeps both sides >= `min_side`."""
    if min(image.size) < 2 * min_side and image.mode == "RGB" and not image.has_transparency_data:
        return image
    return shrink_strips(
        lambda top, bottom: image.crop((0, top, image.width, bottom)), image.size, min_side, _get_white_level(image)
    )


def shrink_strips(
    read_strip: Callable[[int, int], Image.Image],
    size: tuple[int, int],
    min_side: int,
    white_level: float | None = None,
) -> Image.Image:
    """Reduces an image in strips, so it is never copied in full. `read_strip(top, bottom)` returns those rows."""
    width, height = size
    factor = max(1, min(size) // min_side)
    strip_height = max(1, STRIP_PIXELS // (width * factor)) * factor
    strips = [
        _convert_to_opaque_8_bit(read_strip(top, min(top + strip_height, height)), white_level).reduce(factor)
        for top in range(0, height, strip_height)
    ]
    reduced = Image.new(strips[0].mode, (strips[0].width, sum(part.height for part in strips)))
    for index, part in enumerate(strips):
        reduced.paste(part, (0, index * strip_height // factor))
    return reduced


def _get_white_level(image: Image.Image) -> float | None:
    """Returns the value of white for modes of more than 8 bits, which `Image.convert` would clip; otherwise None."""
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        return float(2**bits - 1)
    if image.mode in ("I", "F"):
        max_value = float(np.nan_to_num(image.getextrema()[1]))
        return max(max_value, 1.0 if image.mode == "F" else 65_535.0)
    return None


def _convert_to_opaque_8_bit(strip: Image.Image, white_level: float | None) -> Image.Image:
    if white_level:
        return _convert_floats_to_image(np.nan_to_num(np.asarray(strip, np.float32)) / white_level)
    if strip.has_transparency_data:
        composited = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        return composited.convert("L" if strip.mode.startswith("L") else "RGB")
    return strip if strip.mode in ("RGB", "L", "CMYK") else strip.convert("RGB")


def _convert_floats_to_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None, code_points: tuple[int, int] | None) -> Image.Image:
    """`code_points` is (primaries, transfer curve). A corrupt or incompatible `icc_profile` is ignored."""
    if icc_profile:
        with contextlib.suppress(OSError, TypeError, ValueError, ImageCms.PyCMSError):
            if transform := _build_srgb_transform(icc_profile, image.mode):
                image = transform.apply(image)
    elif code_points and (code_points[0] in _TO_SRGB_PRIMARIES or code_points[1] in (PQ, HLG)):
        image = _convert_by_code_points(image.convert("RGB"), *code_points)
    return image.convert("RGB")


@functools.lru_cache(maxsize=TRANSFORM_CACHE_SIZE)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None for an sRGB profile. Cached, because all photos from one phone have the same profile."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
    if ImageCms.getProfileDescription(profile).startswith("sRGB"):
        return None
    return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")


def _convert_by_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    light = _convert_to_linear_light(np.linspace(0, 1, 256, dtype=np.float32), transfer)[np.asarray(image)]
    light = (light @ np.array(_TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32).T).clip(min=0)
    if transfer in (PQ, HLG):
        # Highlights brighter than white are rolled off rather than clipped.
        headroom = 1 - HIGHLIGHT_KNEE
        light = np.minimum(light, HIGHLIGHT_KNEE) + headroom * np.tanh((light - HIGHLIGHT_KNEE).clip(min=0) / headroom)
    return _convert_floats_to_image(np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055))


def _convert_to_linear_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Diffuse white maps to 1. The constants come from SMPTE ST 2084, ITU-R BT.2100 and sRGB."""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        light = ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** 6.277395 / PQ_WHITE
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.559911) / 0.178833) + 0.284669) / 12)
        light = light / HLG_WHITE
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light)
