"""Finds the items of a batch on which a derivation raises an exception or gives a non-finite score."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from scenetag.pipeline.errors import ScenetagError, UnreadablePhotoError, get_first_line
from scenetag.pipeline.records import Detection
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags, ModelOutputs, TagConfiguration

DerivationOutcome = DerivedTags | UnreadablePhotoError
_CONTROL_DETECTION = Detection("person", 0.9, 1, 0, 0, 1, 1)

log = logging.getLogger(__name__)


def derive_isolating_errors(
    derivation: Derivation, batch: Sequence[ModelOutputs], configuration: TagConfiguration
) -> Sequence[DerivationOutcome]:
    """Derives the batch, or after an exception each item alone.

    An exception for every item and for the control inputs too is a defect of the derivation, and propagates.
    """
    try:
        return _derive_finite_tags(derivation, batch, configuration)
    except Exception:
        outcomes = [_try_derive_tags(derivation, item, configuration) for item in batch]
        controls = (_try_derive_tags(derivation, item, configuration) for item in _build_control_inputs(batch[0]))
        if not any(isinstance(outcome, DerivedTags) for group in (outcomes, controls) for outcome in group):
            raise
        return outcomes


def _derive_finite_tags(
    derivation: Derivation, batch: Sequence[ModelOutputs], configuration: TagConfiguration
) -> Sequence[DerivedTags]:
    results = derivation.derive(batch, configuration)
    for result in results:
        scores = (*result.tags.values(), *result.groups.values(), *(score for _, score in result.scenes or ()))
        if not math.isfinite(sum(scores)):
            raise ValueError("a score is NaN or infinity")
    return results


def _try_derive_tags(derivation: Derivation, item: ModelOutputs, configuration: TagConfiguration) -> DerivationOutcome:
    try:
        return _derive_finite_tags(derivation, [item], configuration)[0]
    except (ScenetagError, MemoryError):
        raise
    except Exception as error:
        log.debug("The derivation %r raised an exception", derivation.name, exc_info=True)
        return UnreadablePhotoError(
            f"the derivation {derivation.name!r} raised {type(error).__name__} on this photo: {get_first_line(error)}"
        )


def _build_control_inputs(item: ModelOutputs) -> list[ModelOutputs]:
    """Returns constant unit vectors of the sizes in `item`, with no detection and with one."""
    embeddings = {model: np.full_like(vector, len(vector) ** -0.5) for model, vector in item.embeddings.items()}
    return [ModelOutputs(item.models, embeddings, detections) for detections in ([], [_CONTROL_DETECTION])]
