"""`Tagger`: tags photos in memory, with no database."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL import Image

from scenetag.api.arguments import parse_model_names, resolve_settings
from scenetag.api.photo_inputs import DecodedInput, InputDecoder, PhotoInput
from scenetag.api.results import Scene
from scenetag.pipeline.errors import InvalidArgumentError, PhotoError
from scenetag.pipeline.progress import ProgressCallback, ProgressTask, use_progress_callback
from scenetag.pipeline.records import Detection, InferenceResult, Metadata
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.derivations import DerivedTags, TagConfiguration
from scenetag.workers.batch.components import Components, Engine
from scenetag.workers.batch.isolation import run_models_isolating_errors


@dataclass(frozen=True)
class Tag:
    name: str
    kind: str
    score: float


@dataclass(frozen=True)
class TaggingResult:
    """The results for one input; each list is in descending order of score. If `error` is set, the rest is empty."""

    tags: list[Tag] = field(default_factory=list)
    groups: list[Tag] = field(default_factory=list)
    scenes: list[Scene] = field(default_factory=list)
    detections: list[Detection] = field(default_factory=list)
    metadata: Metadata | None = None
    # Unit vectors by model name, if requested.
    embeddings: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    error: PhotoError | None = None


class Tagger:
    """Gives the tags that `scenetag run` stores in a new library. The models load on first use and stay loaded.

    `models` selects among the registered models; the default is all. The other arguments are those of `Library`.
    Methods may be called from several threads.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        models: Sequence[str] | None = None,
        on_progress: ProgressCallback | None = None,
        components: Components | None = None,
        **overrides: Any,
    ) -> None:
        self.settings = resolve_settings(settings, overrides)
        self.on_progress = on_progress
        self._components = components or Components()
        self._registry = self._components.create_registry(self.settings)
        self.models = parse_model_names(models, self._registry.names) or list(self._registry.names)
        self._configuration = TagConfiguration()
        self._engine_lock = threading.Lock()
        self._decoder = InputDecoder(
            self._components.create_decoders(self.settings),
            self._registry.get_input_sides(self.models),
            thread_count=self.settings.usable_cores,
        )
        self._finalizer = weakref.finalize(self, self._decoder.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the decoder processes and frees the models. Garbage collection does so too."""
        self._finalizer()
        vars(self).pop("_engine", None)

    def tag_photos(self, photos: Iterable[PhotoInput], *, embeddings: bool = False) -> list[TaggingResult]:
        """Returns one result for each path, encoded image (bytes) or Pillow image, in the same order."""
        return list(self.stream_results(photos, embeddings=embeddings))

    def stream_results(self, photos: Iterable[PhotoInput], *, embeddings: bool = False) -> Iterator[TaggingResult]:
        """Like `tag_photos`, but lazy: it reads `photos` at most two batches ahead of the results."""
        if isinstance(photos, str | bytes | bytearray | os.PathLike | Image.Image):
            raise InvalidArgumentError("`photos` must be an iterable of photos. Put a single photo in a list.")
        if not self._finalizer.alive:
            raise InvalidArgumentError("This Tagger is closed. Create another.")
        with use_progress_callback(self.on_progress):
            task = ProgressTask("Tagging photos", len(photos) if isinstance(photos, Sized) else None)
        batches = itertools.batched(map(self._decoder.submit_photo, photos), self.settings.batch_size)
        with task:
            batch = next(batches, None)
            while batch:
                # Submitted first, so that it is decoded during this batch's inference.
                next_batch = next(batches, None)
                results = self._tag_batch([future.result() for future in batch], embeddings=embeddings)
                task.add_completed(len(results))
                yield from results
                batch = next_batch

    @functools.cached_property
    def _engine(self) -> Engine:
        return self._components.create_engine(self.settings, self._registry)

    def _tag_batch(self, batch: Sequence[DecodedInput | PhotoError], *, embeddings: bool) -> list[TaggingResult]:
        results = {index: TaggingResult(error=item) for index, item in enumerate(batch) if isinstance(item, PhotoError)}
        requests = {
            index: (item.inputs, InferenceResult(item.metadata, frozenset(self.models)))
            for index, item in enumerate(batch)
            if isinstance(item, DecodedInput)
        }
        if requests:
            with self._engine_lock, use_progress_callback(self.on_progress):
                errors = run_models_isolating_errors(self._engine, requests)
            results |= {index: TaggingResult(error=error) for index, error in errors.items()}
        outputs = {index: output for index, (_, output) in requests.items() if index not in results}
        derived, errors = self._registry.catalog.try_derive_tags([*outputs.values()], self._configuration)
        for output_index, (index, output) in enumerate(outputs.items()):
            if output_index in errors:
                results[index] = TaggingResult(error=errors[output_index])
            else:
                results[index] = self._build_result(output, derived[output_index], embeddings=embeddings)
        return [results[index] for index in range(len(batch))]

    def _build_result(
        self, output: InferenceResult, tags_by_kind: dict[str, DerivedTags], *, embeddings: bool
    ) -> TaggingResult:
        return TaggingResult(
            tags=_sort_tags({kind: derived.tags for kind, derived in tags_by_kind.items()}),
            groups=_sort_tags({kind: derived.groups for kind, derived in tags_by_kind.items()}),
            scenes=[
                Scene(rank=rank, category=category, score=score, tag=self._configuration.get_scene_tag(category))
                for derived in tags_by_kind.values()
                for rank, (category, score) in enumerate(derived.scenes or [], start=1)
            ],
            detections=output.detections,
            metadata=output.metadata,
            embeddings=output.embeddings if embeddings else {},
        )


def _sort_tags(scores_by_kind: dict[str, dict[str, float]]) -> list[Tag]:
    tags = [Tag(name, kind, score) for kind, scores in scores_by_kind.items() for name, score in scores.items()]
    return sorted(tags, key=lambda tag: (-tag.score, tag.name))
