"""The gallery's images. They are always re-encoded, so no file's own bytes or metadata reach the browser."""

import functools
import hashlib
import io
import os
import threading
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import InvalidQueryError, UnreadablePhotoError
from scenetag.pipeline.search.photo import PhotoLocation, get_photo_location
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_registered_source
from scenetag.pipeline.tags.taxonomy import load_default_mapping
from scenetag.pipeline.thumbnails import get_thumbnail_directory, get_thumbnail_path
from scenetag.workers.decoding.decode import decode_photo

if TYPE_CHECKING:
    from scenetag.workers.models.scenes.activation_map import SceneMaps

# The maximum length of the longer side, in pixels.
THUMBNAIL_SIDE, PREVIEW_SIDE, MAP_SIDE = 540, 2_000, 256
# The minimum decoded length of the shorter side. The first lets a camera's JPEG be decoded at 1/8 scale.
SMALL_MIN_SIDE, PREVIEW_MIN_SIDE = 360, 1_000


class ImageRenderer:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._open_source = functools.lru_cache(maxsize=32)(open_registered_source)
        # Bounds the memory that whole files take. It is more than the cores, since reading may be slow.
        self._read_slots = threading.Semaphore(min(2 * (os.cpu_count() or 1), 8))
        self._activation_lock = threading.Lock()

    def get_thumbnail(self, photo_id: int) -> bytes:
        photo = get_photo_location(self._database, photo_id)
        path = get_thumbnail_path(self._settings, photo.sha256)
        if not path.exists():
            jpeg = _encode_jpeg(self._load_image(photo, SMALL_MIN_SIDE), THUMBNAIL_SIDE)
            get_thumbnail_directory(self._settings).mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with write_atomically(path) as partial:
                partial.write_bytes(jpeg)
        return path.read_bytes()

    def render_preview(self, photo_id: int) -> bytes:
        return _encode_jpeg(
            self._load_image(get_photo_location(self._database, photo_id), PREVIEW_MIN_SIDE), PREVIEW_SIDE
        )

    def render_activation(self, photo_id: int, category: str) -> bytes:
        """A PNG to stretch over the photo: dark where the category's activation is low, warm where it is high."""
        if category not in load_default_mapping():
            raise InvalidQueryError("That is not a Places365 category.")
        image = self._load_image(get_photo_location(self._database, photo_id), SMALL_MIN_SIDE)
        with self._activation_lock:
            cells = Image.fromarray(self._scene_maps.compute_activation_map(image, category).astype(np.float32))
        heat = np.asarray(cells.resize((MAP_SIDE, MAP_SIDE), Image.Resampling.BICUBIC))
        stops = {0.0: (8, 10, 40, 200), 0.45: (120, 30, 120, 120), 0.75: (250, 110, 40, 90), 1.0: (255, 235, 120, 90)}
        channels = [np.interp(heat, list(stops), levels) for levels in zip(*stops.values(), strict=True)]
        file = io.BytesIO()
        Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8)).save(file, "PNG")
        return file.getvalue()

    @functools.cached_property
    def _scene_maps(self) -> "SceneMaps":
        from scenetag.workers.models.scenes.activation_map import SceneMaps

        return SceneMaps(self._settings)

    def _load_image(self, photo: PhotoLocation, min_side: int) -> Image.Image:
        with self._read_slots:
            content, _ = self._open_source(photo.source_uri, photo.endpoint).read(photo.uri)
            # Only what was tagged is shown. That has also been through the decoder before without crashing it.
            if hashlib.sha256(content).hexdigest() != photo.sha256:
                raise UnreadablePhotoError("the file has changed since it was tagged; run `scenetag backfill`")
            return decode_photo(content, min_side=min_side).image


def _encode_jpeg(image: Image.Image, side: int) -> bytes:
    image.thumbnail((side, side))
    image.info.clear()
    file = io.BytesIO()
    image.save(file, "JPEG", quality=82)
    return file.getvalue()
