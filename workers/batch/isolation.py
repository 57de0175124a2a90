"""Finds the photos of a batch on which a model raises an exception or gives a non-finite output."""

import logging
from collections.abc import Mapping

import numpy as np

from scenetag.pipeline.errors import ScenetagError, UnreadablePhotoError, get_first_line
from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.workers.batch.components import Engine
from scenetag.workers.decoding.inputs import ResizedInputs

InferenceRequest = tuple[ResizedInputs, InferenceResult]

_CONTROL_METADATA = Metadata(width=640, height=480)
_CONTROL_GRAY_LEVEL = 128

log = logging.getLogger(__name__)


def run_models_isolating_errors[Key](
    engine: Engine, requests: Mapping[Key, InferenceRequest]
) -> dict[Key, UnreadablePhotoError]:
    """Runs the batch, or after an exception each photo alone. Returns the errors that are specific to a photo."""
    has_raised = _try_run_models(engine, [*requests.values()]) is not None
    errors = _run_photos_separately(engine, requests) if has_raised else {}
    for key, (_, result) in requests.items():
        # Postgres would reject the whole batch for one NaN.
        if key not in errors and not result.is_finite():
            errors[key] = UnreadablePhotoError("a model's output contains NaN or infinity")
    return errors


def _run_photos_separately[Key](
    engine: Engine, requests: Mapping[Key, InferenceRequest]
) -> dict[Key, UnreadablePhotoError]:
    """An exception that a gray control image raises too is the engine's, such as a lost CUDA context. It propagates."""
    errors = {}
    for key, (inputs, result) in requests.items():
        if _try_run_models(engine, [(inputs, result)]) is None:
            continue
        control_inputs = {side: np.full_like(pixels, _CONTROL_GRAY_LEVEL) for side, pixels in inputs.items()}
        # Brackets a second attempt, so that an engine fault that begins or ends meanwhile fails no photo.
        engine.run_models([(control_inputs, InferenceResult(_CONTROL_METADATA, result.models))])
        if message := _try_run_models(engine, [(inputs, result)]):
            engine.run_models([(control_inputs, InferenceResult(_CONTROL_METADATA, result.models))])
            errors[key] = UnreadablePhotoError(message)
    return errors


def _try_run_models(engine: Engine, requests: list[InferenceRequest]) -> str | None:
    """Returns a description of the exception, if any."""
    try:
        engine.run_models(requests)
    except (ScenetagError, MemoryError):
        raise
    except Exception as error:
        log.debug("A model raised an exception on %d photos", len(requests), exc_info=True)
        return f"a model raised {type(error).__name__} on this photo: {get_first_line(error)}"
    return None
