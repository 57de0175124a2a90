"""Decodes a `Tagger`'s inputs: paths and bytes in the decoder processes, Pillow images in this process."""

import os
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from scenetag.api.arguments import Location
from scenetag.pipeline.errors import PhotoError, UnreadablePhotoError
from scenetag.pipeline.records import Metadata
from scenetag.pipeline.sources.base import check_size
from scenetag.workers.batch.components import MAX_DECODERS, Decoders
from scenetag.workers.decoding.inputs import ResizedInputs, resize_inputs
from scenetag.workers.decoding.normalization import convert_pillow_image

type PhotoInput = Location | bytes | bytearray | memoryview | Image.Image


@dataclass(frozen=True)
class DecodedInput:
    metadata: Metadata
    inputs: ResizedInputs


class InputDecoder:
    def __init__(self, decoders: Decoders, sides: Collection[int], *, thread_count: int) -> None:
        self._decoders = decoders
        self._sides = sides
        # Each thread holds one file in memory.
        self._executor = ThreadPoolExecutor(min(thread_count, MAX_DECODERS))

    def submit_photo(self, photo: PhotoInput) -> Future[DecodedInput | PhotoError]:
        """Mutable inputs are consumed before this returns, since the caller may then close or reuse them."""
        if not isinstance(photo, Image.Image):
            immutable = bytes(photo) if isinstance(photo, bytearray | memoryview) else photo
            return self._executor.submit(self._decode_photo, immutable)
        future: Future[DecodedInput | PhotoError] = Future()
        future.set_result(self._decode_photo(photo))
        return future

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._decoders.close()

    def _decode_photo(self, photo: Location | bytes | Image.Image) -> DecodedInput | PhotoError:
        try:
            if isinstance(photo, Image.Image):
                decoded = convert_pillow_image(photo)
                return DecodedInput(decoded.metadata, resize_inputs(decoded.image, self._sides))
            return DecodedInput(*self._decoders.decode(_read_content(photo), self._sides))
        except PhotoError as error:
            return type(error)(str(error))  # The original's traceback would keep the file's bytes in memory.


def _read_content(photo: object) -> bytes:
    if isinstance(photo, bytes):
        check_size(len(photo))
        return photo
    if not isinstance(photo, str | os.PathLike):
        raise UnreadablePhotoError(f"expected a path, bytes or a Pillow image, not {type(photo).__name__}")
    path = Path(os.path.expanduser(photo))
    try:
        check_size(path.stat().st_size)
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise UnreadablePhotoError(f"{path} is not a regular file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadablePhotoError(f"cannot read {photo}: {getattr(error, 'strerror', error)}") from error
