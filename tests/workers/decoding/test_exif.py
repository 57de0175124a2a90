import functools
import zlib
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import IFDRational

from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.decoding.exif import Exif
from tests.support.samples import encode_image

EXIF_BYTES = 164
PIXELS = Image.new("RGB", (8, 8))


def build_exif_bytes(main=(), details=(), gps=()):
    exif = Image.Exif()
    exif.update({**dict(main), IFD.Exif: dict(details), IFD.GPSInfo: dict(gps)})
    return exif.tobytes()


def round_trip_metadata(format_name="JPEG", **directories):
    return decode_photo(encode_image(PIXELS, format_name, exif=build_exif_bytes(**directories))).metadata


def build_gps_tags(latitude, north_south, longitude, east_west):
    return {
        GPS.GPSLatitude: latitude,
        GPS.GPSLatitudeRef: north_south,
        GPS.GPSLongitude: longitude,
        GPS.GPSLongitudeRef: east_west,
    }


@pytest.mark.parametrize(
    ("date", "offset", "local", "timestamp"),
    [
        ("2021:06:05 14:30:00", "-03:30", "2021-06-05 14:30:00", "2021-06-05 14:30:00-03:30"),
        ("2021:06:05 14:30:00+02:00", "", "2021-06-05 14:30:00", "2021-06-05 14:30:00+02:00"),
        ("2021-06-05T14:30:00.25Z", "", "2021-06-05 14:30:00", "2021-06-05 14:30:00+00:00"),
        ("2021:06:05 14:30:00\0junk", "   :  ", "2021-06-05 14:30:00", None),
        ("2021:06:05 02:30:00 PM", "+99:00", "2021-06-05 14:30:00", None),
        ("1931:01:02 03:04:05", "", "1931-01-02 03:04:05", None),
        ("0000:00:00 00:00:00", "+01:00", None, None),
        ("    :  :     :  :  ", "", None, None),
        ("2021:02:30 10:00:00", "", None, None),
    ],
)
def test_device_date_formats_parse_to_local_time_and_offset(date, offset, local, timestamp):
    metadata = round_trip_metadata(details={Tag.DateTimeOriginal: date, Tag.OffsetTimeOriginal: offset})
    assert [value and str(value) for value in (metadata.taken_local, metadata.taken_at)] == [local, timestamp]


def test_modification_time_is_not_used_as_capture_time():
    assert round_trip_metadata(main={Tag.DateTime: "2021:06:05 14:30:00"}).taken_local is None


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_time_position_and_camera_are_read_from_every_format(format_name):
    metadata = round_trip_metadata(
        format_name,
        main={Tag.Make: "Canon", Tag.Model: "Canon EOS R5\0\0"},
        details={Tag.DateTimeOriginal: "2021:06:05 14:30:00"},
        gps=build_gps_tags((33.0, 30.0, 0.0), "S", (70.0, 45.0, 0.0), "W"),
    )
    assert (metadata.camera, metadata.taken_local) == ("Canon EOS R5", datetime(2021, 6, 5, 14, 30))
    assert (metadata.latitude, metadata.longitude) == (-33.5, -70.75)


@pytest.mark.parametrize(
    ("gps", "expected"),
    [
        (build_gps_tags((IFDRational(0, 0),) * 3, "N", (1.0, 0.0, 0.0), "E"), None),
        (build_gps_tags((IFDRational(5, 0), 0.0, 0.0), "N", (1.0, 0.0, 0.0), "E"), None),
        (build_gps_tags((0.0, 0.0, 0.0), "N", (0.0, 0.0, 0.0), "E"), None),
        (build_gps_tags((4e9, 0.0, 0.0), "N", (1.0, 0.0, 0.0), "E"), None),
        (build_gps_tags((1.0, 0.0, 0.0), "\0", (1.0, 0.0, 0.0), "E"), None),
        (build_gps_tags((1.0, 30.0, IFDRational(0, 0)), "N", (0.0, 0.0, 0.0), "E"), 1.5),
    ],
)
def test_invalid_gps_position_is_none(gps, expected):
    metadata = round_trip_metadata(gps=gps)
    assert (metadata.latitude, metadata.longitude is None) == (expected, expected is None)


@given(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)), st.integers(-48, 56), st.booleans())
def test_any_time_and_offset_round_trip(local, quarter_hours, inline):
    timestamp = local.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=15 * quarter_hours)))
    date, offset = f"{timestamp:%Y:%m:%d %H:%M:%S}", timestamp.isoformat()[-6:]
    tags = (
        {Tag.DateTimeOriginal: date + offset}
        if inline
        else {Tag.DateTimeOriginal: date, Tag.OffsetTimeOriginal: offset}
    )
    metadata = round_trip_metadata(details=tags)
    assert (metadata.taken_local, metadata.taken_at) == (timestamp.replace(tzinfo=None), timestamp)


NUMBERS = st.floats() | st.integers() | st.builds(IFDRational, st.integers(0, 2**32), st.integers(0, 3))
VALUES = NUMBERS | st.text() | st.binary() | st.sampled_from("NSEW") | st.lists(NUMBERS, max_size=4).map(tuple)
TAGS = [1, 2, 3, 4, Tag.Make, Tag.Model, Tag.Orientation, Tag.DateTimeOriginal, Tag.OffsetTimeOriginal]


@given(st.fixed_dictionaries(dict.fromkeys(TAGS, VALUES)))
def test_arbitrary_tag_values_yield_storable_metadata(tags):
    exif = Exif(tags, tags, tags)
    metadata = exif.build_metadata(1, 1)
    assert 1 <= exif.orientation <= 8
    assert metadata.camera is None or (metadata.camera.isprintable() and len(metadata.camera) <= 200)
    assert metadata.latitude is None or (abs(metadata.latitude) <= 90 and abs(metadata.longitude) <= 180)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@given(changes=st.dictionaries(st.integers(0, EXIF_BYTES - 1), st.integers(0, 255), max_size=12))
def test_corrupt_exif_does_not_fail_decoding(format_name, changes):
    file = bytearray(encode_with_valid_exif(format_name))
    start = file.index(b"MM\0*")
    for index, value in changes.items():
        file[start + index] = value
    if format_name == "PNG":  # Software that writes invalid EXIF still writes a valid CRC.
        end = start + EXIF_BYTES
        file[end : end + 4] = zlib.crc32(file[start - 4 : end]).to_bytes(4)
    assert decode_photo(bytes(file)).image.size == (8, 8)


@functools.cache
def encode_with_valid_exif(format_name):
    exif = build_exif_bytes(
        {Tag.Make: "Canon"}, {Tag.DateTimeOriginal: "2021:06:05 14:30:00"}, build_gps_tags(1.0, "N", 2.0, "E")
    )
    assert len(exif) == EXIF_BYTES + len("Exif\0\0")
    return encode_image(PIXELS, format_name, exif=exif)
