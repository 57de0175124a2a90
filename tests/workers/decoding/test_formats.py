import csv
import io
import re
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from scenetag.pipeline.errors import UnreadablePhotoError
from scenetag.workers.decoding import readers
from scenetag.workers.decoding.decode import decode_photo
from tests.support.samples import (
    SHARED,
    compute_pixel_difference,
    create_noise_image,
    encode_image,
    encode_with_orientation,
    needs_shared,
    open_sample,
)

CAT = open_sample("cat.png")
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"]


def read_shared_format_rows():
    table = SHARED / "photos/formats.csv"
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines())) if table.exists() else []


def decode_shared_photo(name):
    return decode_photo((SHARED / "photos/formats" / name).read_bytes())


@needs_shared
@pytest.mark.parametrize("row", read_shared_format_rows(), ids=lambda row: row["file"])
def test_real_device_files_have_expected_size_time_and_position(row):
    metadata = decode_shared_photo(row["file"]).metadata
    assert (metadata.width, metadata.height) == (int(row["width"]), int(row["height"]))
    if (
        row["taken_local"]
        and row["taken_local"][:4].encode() not in (SHARED / "photos/formats" / row["file"]).read_bytes()
    ):
        assert metadata.taken_local is None
        pytest.xfail("the table gives a date, but the file holds none")
    assert str(metadata.taken_local or "") == row["taken_local"]
    assert str(metadata.taken_at or "")[19:] == row["utc_offset"]
    for value, expected in ((metadata.latitude, row["latitude"]), (metadata.longitude, row["longitude"])):
        assert value == (pytest.approx(float(expected), abs=1e-5) if expected else None)


@needs_shared
def test_real_files_are_oriented_and_tone_mapped():
    for orientation in (2, 3, 4, 5, 6, 8):
        assert (
            compute_pixel_difference(
                decode_shared_photo("orientation-1.jpg").image,
                decode_shared_photo(f"orientation-{orientation}.jpg").image,
            )
            < 3
        )
    # The same scene in HDR and SDR. Decoded as sRGB, the HDR file would have about half the contrast.
    hdr, sdr = (np.asarray(decode_shared_photo(name).image) for name in ("avif-hdr-pq.avif", "gainmap-adobe.jpg"))
    assert hdr.std() == pytest.approx(sdr.std(), rel=0.2)


@needs_shared
def test_display_p3_profile_is_converted_to_srgb():
    profile = Image.open(SHARED / "photos/formats/iphone-gainmap-mpo.jpg").info["icc_profile"]
    srgb_red_in_p3 = Image.new("RGB", (8, 8), (234, 51, 35))
    assert decode_photo(encode_image(srgb_red_in_p3, "PNG", icc_profile=profile)).image.getpixel(
        (0, 0)
    ) == pytest.approx((255, 0, 0), abs=6)


def test_display_p3_code_point_is_converted_to_srgb():
    file = encode_image(
        Image.new("RGB", (64, 64), (234, 51, 35)), "HEIF", quality=-1, color_primaries=12, transfer_characteristics=13
    )
    assert decode_photo(file).image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=12)


def test_cmyk_profile_is_applied_unless_corrupt():
    # An ICC profile whose 2 x 2 x 2 x 2 lookup table maps cyan to mid gray.
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + bytes(range(256)) * 4
    table += (
        b"".join(bytes([lightness, 128, 128]) for lightness in [255, *[0] * 7, 128, *[0] * 7]) + bytes(range(256)) * 3
    )
    header = struct.pack(">I4xI4s4s4s12x4s88x", 144 + len(table), 0x02100000, b"scnr", b"CMYK", b"Lab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert decode_photo(encode_image(cyan, icc_profile=profile)).image.getpixel((0, 0)) == pytest.approx(
        (119, 119, 119), abs=4
    )
    assert decode_photo(encode_image(cyan, icc_profile=b"damaged")).image.getpixel((0, 0)) == (0, 255, 255)


@pytest.mark.parametrize("format_name", FORMATS)
def test_complete_file_decodes_and_truncated_file_is_rejected(format_name):
    file = encode_image(CAT, format_name)
    assert compute_pixel_difference(CAT, decode_photo(file).image) < 5
    with pytest.raises(UnreadablePhotoError, match=f"the {format_name} file is (cut off|damaged)"):
        decode_photo(file[: len(file) // 2])


JPEGS = {
    "baseline": encode_image(CAT),
    "progressive": encode_image(CAT, progressive=True),
    "restart markers": encode_image(CAT, restart_marker_rows=1),
    "cmyk": encode_image(CAT.convert("CMYK")),
    "grey": encode_image(CAT.convert("L")),
    "stray bytes in the header": encode_image(CAT).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
}


@pytest.mark.parametrize("kind", JPEGS)
def test_jpeg_requires_complete_image_data_but_no_end_marker(kind):
    file = JPEGS[kind]
    full_image = decode_photo(file).image
    assert compute_pixel_difference(CAT.convert("L"), full_image.convert("L")) < 5
    video = b"\0\0\0\x18ftypmp42" + create_noise_image(0).tobytes()
    for valid_variant in (file[:-2], file + video, file + bytes(999)):
        assert compute_pixel_difference(full_image, decode_photo(valid_variant).image) == 0
    for fraction in (0.5, 0.9):
        for ending in (b"", bytes(len(file)), b"\xff\xd9"):
            with pytest.raises(UnreadablePhotoError, match="cut off"):
                decode_photo(file[: int(fraction * len(file))] + ending)


@pytest.mark.parametrize("format_name", ["GIF", "MPO", "TIFF", "WEBP"])
def test_multi_frame_file_decodes_first_frame(format_name):
    file = encode_image(CAT, format_name, save_all=True, append_images=[Image.new("RGB", CAT.size)])
    assert compute_pixel_difference(CAT, decode_photo(file).image) < 5


@pytest.mark.parametrize("format_name", ["PPM", "EPS", "PCX", "ICO", "TGA", "JPEG2000"])
def test_unlisted_format_is_rejected(format_name):
    with pytest.raises(UnreadablePhotoError, match=r"not (in a )?supported"):
        decode_photo(encode_image(CAT, format_name))


@given(
    st.integers(1, 8),
    st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]),
    st.tuples(st.integers(100, 900), st.integers(100, 900)),
    st.tuples(*[st.floats(0, 0.45)] * 2, *[st.floats(0.55, 1)] * 2),
)
def test_box_coordinates_are_upright_for_any_orientation(orientation, format_name, size, box):
    upright = Image.new("L", size)
    upright.paste(255, [round(edge * side) for edge, side in zip(box, size * 2, strict=True)])
    photo = decode_photo(encode_with_orientation(upright, orientation, format_name))
    bounding_box = photo.image.convert("L").point(lambda level: level > 127).getbbox()
    assert (photo.metadata.width, photo.metadata.height) == size
    assert [edge / side for edge, side in zip(bounding_box, photo.image.size * 2, strict=True)] == pytest.approx(
        box, abs=0.015
    )


@pytest.mark.parametrize("orientation", range(2, 9))
def test_heic_orientation_in_container_exif_or_both_is_applied_once(orientation):
    upright = CAT.resize((96, 64))

    def set_exif_orientation(file, value):
        entry = struct.pack(">HHI", ExifTags.Base.Orientation, 3, 1)
        changed, count = re.subn(re.escape(entry) + b"..", lambda _: entry + struct.pack(">H", value), file, flags=re.S)
        assert count == 1
        return changed

    in_container = encode_with_orientation(upright, orientation, "HEIF")
    rotated_pixels = Image.open(io.BytesIO(encode_with_orientation(upright, orientation, "BMP")))
    not_in_container = encode_with_orientation(rotated_pixels, 1, "HEIF")
    for file in (
        set_exif_orientation(in_container, 1),
        set_exif_orientation(in_container, orientation),
        set_exif_orientation(not_in_container, orientation),
    ):
        photo = decode_photo(file)
        assert (photo.metadata.width, photo.metadata.height) == upright.size
        assert compute_pixel_difference(upright, photo.image) < 8
    assert (
        compute_pixel_difference(upright, decode_photo(encode_with_orientation(upright, orientation, "AVIF")).image) < 8
    )


def decode_with_ffmpeg_and_libheif(file, min_side, monkeypatch):
    monkeypatch.delattr(readers, "shrink_strips")  # Disables the libheif fallback, which would hide an FFmpeg error.
    return decode_photo(file, min_side=min_side).image, Image.open(io.BytesIO(file))


@pytest.mark.parametrize(
    ("orientation", "color"),
    [
        *((orientation, {}) for orientation in range(1, 9)),
        (1, {"matrix_coefficients": 1, "full_range_flag": 0}),
        (1, {"matrix_coefficients": 9, "chroma": 444}),
    ],
)
def test_tiled_heic_matches_libheif_output(orientation, color, monkeypatch):
    file = encode_with_orientation(CAT.resize((300, 200)), orientation, "HEIF", tile_size=128, **color)
    reduced, full_image = decode_with_ffmpeg_and_libheif(file, 100, monkeypatch)
    assert reduced.size == (150, 100)
    assert compute_pixel_difference(reduced, full_image.reduce(2)) < 1


@needs_shared
@pytest.mark.parametrize("name", ["iphone13pro.heic", "iphone8-rotated.heic"])
def test_iphone_tiled_heic_matches_libheif_output(name, monkeypatch):
    monkeypatch.setattr("scenetag.workers.decoding.normalization.convert_to_srgb", lambda image, *_: image)
    reduced, full_image = decode_with_ffmpeg_and_libheif(
        (SHARED / "photos/formats" / name).read_bytes(), 360, monkeypatch
    )
    assert compute_pixel_difference(reduced, full_image.reduce(8)) < 1


def test_zero_filled_heic_is_rejected_but_trailing_padding_is_accepted():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(512, 512, 3), dtype=np.uint8))
    file = encode_image(noise, "HEIF", tile_size=128, quality=80, enc_params={"preset": "ultrafast"})
    assert decode_photo(file + bytes(100_000)).metadata.width == 512
    with pytest.raises(UnreadablePhotoError, match="cut off"):
        decode_photo(file[: len(file) // 2].ljust(len(file), b"\0"))


def test_unsupported_tiled_heic_falls_back_to_libheif():
    identity_matrix_heic = encode_image(CAT, "HEIF", tile_size=128, matrix_coefficients=0, chroma=444)
    assert compute_pixel_difference(CAT, decode_photo(identity_matrix_heic).image) < 5


@pytest.mark.parametrize("format_name", ["PNG", "TIFF"])
def test_16_bit_pixels_are_scaled(format_name):
    grayscale = CAT.convert("L")
    image_16_bit = Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257)
    assert (
        compute_pixel_difference(grayscale.convert("RGB"), decode_photo(encode_image(image_16_bit, format_name)).image)
        == 0
    )


@pytest.mark.parametrize(
    ("mode", "format_name"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "WEBP")]
)
def test_transparency_is_composited_on_white(mode, format_name):
    file = encode_image(Image.new(mode, (8, 8)), format_name, **({"transparency": 0} if mode == "P" else {}))
    assert decode_photo(file).image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("format_name", "options"), [("JPEG", {}), ("PNG", {}), ("HEIF", {"thumbnails": [300]})])
def test_min_side_selects_output_size_without_upscaling(format_name, options):
    file = encode_with_orientation(CAT.resize((400, 600)), 6, format_name, **options)
    sizes = [decode_photo(file, min_side=side).image.size for side in (200, 201, 1200)]
    assert sizes == [(200, 300), (400, 600), (400, 600)]


def test_panorama_is_not_cropped():
    panorama = Image.new("RGB", (16_000, 800))
    panorama.paste("red", (0, 0, 200, 800))
    panorama.paste("blue", (15_800, 0, 16_000, 800))
    image = decode_photo(encode_image(panorama, "BMP")).image
    assert [image.getpixel((x, y)) for x, y in ((0, 0), (-1, -1))] == [(255, 0, 0), (0, 0, 255)]


def build_dng(sensor, preview):
    """Uses a camera's layout: the preview first, then the sensor mosaic in a SubIFD. The orientation is 6."""
    tags = [(50706, "B", 4, b"\1\4\0\0"), (274, "H", 1, 6), (271, "s", 0, "Acme"), (272, "s", 0, "One")]
    tags += [(36867, "s", 0, "2021:06:05 14:30:00")]
    pattern = [(33421, "H", 2, (2, 2)), (33422, "B", 4, b"\0\1\1\2")]
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(np.asarray(preview), photometric="rgb", subfiletype=1, subifds=1, extratags=tags, metadata=None)
        mosaic = (np.asarray(sensor.convert("L")) / 255) ** 2.2 * 65535
        writer.write(mosaic.astype(np.uint16), photometric="cfa", subfiletype=0, extratags=pattern, metadata=None)
    return file.getvalue()


@pytest.mark.parametrize("preview_is_large", [True, False])
def test_raw_decodes_upright_from_large_preview_or_sensor_data(preview_is_large):
    scene, blank = CAT.resize((1200, 800)), Image.new("RGB", (1200, 800))
    file = build_dng(blank, scene.reduce(2)) if preview_is_large else build_dng(scene, blank.reduce(10))
    photo = decode_photo(file)
    metadata = photo.metadata
    assert (metadata.width, metadata.height, metadata.camera, metadata.taken_local.year) == (
        800,
        1200,
        "Acme One",
        2021,
    )
    upright = scene.rotate(-90, expand=True).resize(photo.image.size)
    assert np.corrcoef([np.ravel(image.convert("L")) for image in (upright, photo.image)])[0, 1] > 0.95
    with pytest.raises(UnreadablePhotoError, match="cut off"):
        decode_photo(file[:-100_000])
