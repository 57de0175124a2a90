"""Turns claimed photos into model inputs: fetch, hash, look up and decode, in threads and in bounded memory."""

import contextlib
import copy
import functools
import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import NotAPhotoError, PhotoError, ServiceUnavailableError
from scenetag.pipeline.ledger.completed_models import CompletedModelLookup
from scenetag.pipeline.ledger.file_states import ClaimedPhoto, Content
from scenetag.pipeline.ledger.leases import Lease
from scenetag.pipeline.records import InferenceResult
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_registered_source
from scenetag.pipeline.sources.base import MAX_PARALLEL_READS, Source, check_size
from scenetag.pipeline.sources.file_names import has_photo_suffix
from scenetag.workers.batch.activity import Activity
from scenetag.workers.batch.components import Decoders
from scenetag.workers.batch.reading import read_photo
from scenetag.workers.decoding.formats import SNIFFED_BYTES, detect_format
from scenetag.workers.decoding.inputs import ResizedInputs
from scenetag.workers.models.registry import ModelRegistry

# Fetching a photo takes several times as long as decoding it.
THREADS_PER_CORE = 4
MIN_THREADS = 12
# The total size of the files in memory. A larger file is processed alone.
MAX_BUFFERED_BYTES = 250_000_000


@dataclass(frozen=True)
class PreparedPhoto:
    content: Content
    # None if the content already has current results of every required model.
    inference_request: tuple[ResizedInputs, InferenceResult] | None = None


PreparationOutcome = PreparedPhoto | PhotoError | ServiceUnavailableError


class _MemoryBudget:
    """Grants reservations in FIFO order, so that small files cannot starve a large one."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = self._free_bytes = total_bytes
        self._queue_lock = threading.Lock()
        self._bytes_released = threading.Condition()

    @contextlib.contextmanager
    def reserve_bytes(self, size: int) -> Iterator[None]:
        size = min(size, self._total_bytes)
        with self._queue_lock, self._bytes_released:
            self._bytes_released.wait_for(lambda: self._free_bytes >= size)
            self._free_bytes -= size
        try:
            yield
        finally:
            with self._bytes_released:
                self._free_bytes += size
                self._bytes_released.notify()


class PhotoPreparer:
    def __init__(
        self, database: Database, settings: Settings, registry: ModelRegistry, decoders: Decoders, activity: Activity
    ) -> None:
        thread_count = min(max(THREADS_PER_CORE * settings.usable_cores, MIN_THREADS), MAX_PARALLEL_READS)
        self._database = database
        self._lease_seconds = settings.lease_seconds
        self._registry = registry
        self._decoders = decoders
        self._activity = activity
        self._lookup = CompletedModelLookup(database, registry.versions)
        self._executor = ThreadPoolExecutor(thread_count)
        self._memory_budget = _MemoryBudget(MAX_BUFFERED_BYTES)
        self._open_source = functools.lru_cache(maxsize=32)(open_registered_source)

    def submit_photos(self, lease: Lease) -> dict[int, Future[PreparationOutcome]]:
        """Returns a future by photo id. Photos start in submission order, so the oldest batch is ready first."""
        source = self._open_source(lease.source.uri, lease.source.endpoint)
        return {photo.id: self._executor.submit(self._try_prepare_photo, source, photo) for photo in lease.photos}

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._decoders.close()

    def _try_prepare_photo(self, source: Source, photo: ClaimedPhoto) -> PreparationOutcome:
        try:
            return self._prepare_photo(source, photo)
        except (PhotoError, ServiceUnavailableError) as error:
            return copy.copy(error)  # The original's traceback would keep the file's bytes alive.

    def _prepare_photo(self, source: Source, photo: ClaimedPhoto) -> PreparedPhoto:
        read = functools.partial(read_photo, self._database, source, photo.uri, lease_seconds=self._lease_seconds)
        if not has_photo_suffix(photo.uri):
            with self._activity.track_stage("fetch"):
                if not (photo.size and detect_format(read(first_bytes=SNIFFED_BYTES)[0])):
                    raise NotAPhotoError("the file has neither the suffix nor the signature of a photo format")
        check_size(photo.size)
        with self._memory_budget.reserve_bytes(photo.size):
            with self._activity.track_stage("fetch"):
                data, marker = read()
            content = Content(hashlib.sha256(data).hexdigest(), marker, len(data))
            with self._activity.track_stage("look_up"):
                models = frozenset(photo.models) - self._lookup.get_completed_models(content.sha256)
            if not models:
                return PreparedPhoto(content)
            with self._activity.track_stage("decode"):
                try:
                    metadata, inputs = self._decoders.decode(data, self._registry.get_input_sides(models))
                except PhotoError as error:
                    error.sha256 = content.sha256
                    raise
        return PreparedPhoto(content, (inputs, InferenceResult(metadata, models)))
