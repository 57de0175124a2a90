"""Capture time, GPS position and camera from EXIF. A missing or invalid value is None and never fails the photo."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

from PIL import ExifTags, Image
from PIL.ExifTags import GPS, IFD

from scenetag.pipeline.records import Metadata

Tag = ExifTags.Base
Directory = Mapping[int, Any]

FIRST_PHOTO_YEAR, LAST_YEAR = 1826, 2200
MAX_OFFSET = timedelta(hours=14)
MAX_CAMERA_LENGTH = 200

# The DateTime tag is not used, because editors set it to the modification time.
_DATES = ((Tag.DateTimeOriginal, Tag.OffsetTimeOriginal), (Tag.DateTimeDigitized, Tag.OffsetTimeDigitized))
_DATE = re.compile(r"(\d{4})[:/.-] ?(\d\d?)[:/.-] ?(\d\d?)[ T:]+(\d\d?)[:.] ?(\d\d?)(?:[:.] ?(\d\d?))?(?:\.\d+)? ?(.*)")
_OFFSET = re.compile(r"Z|([+-])(\d\d?)(?::?([0-5]\d))?")


@dataclass(frozen=True)
class Exif:
    main: Directory = field(default_factory=dict)
    details: Directory = field(default_factory=dict)
    gps: Directory = field(default_factory=dict)

    @classmethod
    def parse_tags(cls, source: Image.Image | bytes) -> "Exif":
        """Returns all readable tags of an image, or of bytes in TIFF layout."""
        main: dict[int, Any] = {}
        directories: dict[int, Directory] = {IFD.Exif: {}, IFD.GPSInfo: {}}
        with contextlib.suppress(Exception):  # Pillow raises many exception types on corrupt EXIF.
            if isinstance(source, bytes):
                exif = Image.Exif()
                exif.load(source)
            else:
                exif = source.getexif()
            for tag in list(exif):
                with contextlib.suppress(Exception):
                    main[tag] = exif[tag]
                    if tag in directories:
                        directories[tag] = exif.get_ifd(tag)
        return cls(main, *directories.values())

    @property
    def orientation(self) -> int:
        value = self.main.get(Tag.Orientation)
        return value if isinstance(value, int) and 1 <= value <= 8 else 1

    def build_metadata(self, width: int, height: int) -> Metadata:
        return Metadata(width, height, *self._parse_timestamps(), *self._parse_position(), self._parse_camera())

    def _parse_timestamps(self) -> tuple[datetime | None, datetime | None]:
        tags = {**self.main, **self.details}
        for date_tag, offset_tag in _DATES:
            if not (match := _DATE.fullmatch(_decode_text(tags.get(date_tag)))):
                continue
            year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
            suffix = match[7].upper()
            if suffix in ("AM", "PM") and hour <= 12:
                hour = hour % 12 + 12 * (suffix == "PM")
            with contextlib.suppress(ValueError):
                # Some phones write the hour after midnight as 24.
                local = datetime(year, month, day, 0 if hour == 24 else hour, minute, second)
                if FIRST_PHOTO_YEAR <= year <= LAST_YEAR:
                    zone = _parse_utc_offset(suffix) or _parse_utc_offset(_decode_text(tags.get(offset_tag)))
                    return local, local.replace(tzinfo=zone) if zone else None
        return None, None

    def _parse_position(self) -> tuple[float | None, float | None]:
        latitude = _parse_degrees(self.gps.get(GPS.GPSLatitude), self.gps.get(GPS.GPSLatitudeRef), "NS", 90)
        longitude = _parse_degrees(self.gps.get(GPS.GPSLongitude), self.gps.get(GPS.GPSLongitudeRef), "EW", 180)
        # Receivers without a fix write zeros.
        if latitude is None or longitude is None or latitude == longitude == 0:
            return None, None
        return latitude, longitude

    def _parse_camera(self) -> str | None:
        make, model = _decode_text(self.main.get(Tag.Make)), _decode_text(self.main.get(Tag.Model))
        repeats_make = model.lower().startswith(make.lower().partition(" ")[0])
        return (model if repeats_make else f"{make} {model}")[:MAX_CAMERA_LENGTH].strip() or None


def _decode_text(value: Any) -> str:
    """Returns the printable text before the first NUL, after which cameras write uninitialized memory."""
    if isinstance(value, str):
        value = value.encode("latin-1", "replace")  # Pillow decodes as Latin-1, but cameras write UTF-8.
    if not isinstance(value, bytes):
        return ""
    text = value.partition(b"\0")[0].decode("utf-8", "replace")
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _parse_utc_offset(text: str) -> timezone | None:
    if not (match := _OFFSET.fullmatch(text)):
        return None
    offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
    return timezone(-offset if match[1] == "-" else offset) if offset <= MAX_OFFSET else None


def _parse_degrees(value: Any, reference: Any, hemispheres: str, limit: int) -> float | None:
    hemisphere = _decode_text(reference).upper()[:1]
    parts = list(value) if isinstance(value, tuple) else [value]
    if not hemisphere or hemisphere not in hemispheres or not 1 <= len(parts) <= 3:
        return None
    # Devices that give decimal minutes write the unused seconds as 0/0.
    if len(parts) == 3 and getattr(parts[2], "numerator", None) == 0:
        parts.pop()
    try:
        degrees = sum(abs(float(part)) / 60**index for index, part in enumerate(parts))
    except (TypeError, ValueError, ArithmeticError):
        return None
    if not math.isfinite(degrees) or degrees > limit:
        return None
    return degrees if hemisphere == hemispheres[0] else -degrees
