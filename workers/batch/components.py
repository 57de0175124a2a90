"""The replaceable parts of tagging: the model registry, the inference engine and the decoders."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.decoder_process import DecoderPool
from scenetag.workers.decoding.inputs import ResizedInputs
from scenetag.workers.models.inference import InferenceEngine
from scenetag.workers.models.registry import ModelRegistry

MAX_DECODERS = 16


class Engine(Protocol):
    """The interface of `InferenceEngine`."""

    device: str

    def load(self, models: Collection[str]) -> None: ...

    def run_models(self, photos: Sequence[tuple[ResizedInputs, InferenceResult]]) -> None: ...


class Decoders(Protocol):
    """The interface of `DecoderPool`."""

    def decode(self, content: bytes, sides: Collection[int]) -> tuple[Metadata, ResizedInputs]: ...

    def close(self) -> None: ...


def create_decoder_pool(settings: Settings) -> DecoderPool:
    return DecoderPool(min(settings.usable_cores, MAX_DECODERS), timeout_seconds=settings.decode_timeout_seconds)


@dataclass(frozen=True, kw_only=True)
class Components:
    """Factories for the parts. A Celery worker pickles them for its child process, so use module-level callables."""

    create_registry: Callable[[Settings], ModelRegistry] = ModelRegistry
    create_engine: Callable[[Settings, ModelRegistry], Engine] = InferenceEngine
    create_decoders: Callable[[Settings], Decoders] = create_decoder_pool
