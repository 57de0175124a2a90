"""Embeds a query text in the space of the `search` embeddings."""

import functools
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scenetag.pipeline.errors import InvalidQueryError
from scenetag.pipeline.search.query import QueryEmbedding, validate_text
from scenetag.pipeline.search.vectors import (
    format_vector,
)
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP

if TYPE_CHECKING:
    from scenetag.workers.models.siglip.text_encoder import TextEncoder

# Under this cosine, most of the photos that a text finds do not show it.
MIN_TEXT_SCORE = 0.07
# Nonsense and vague texts score fairly well with every photo, so a match must also stand out from a typical one.
MARGIN_OVER_MEAN = 0.045
TEXT_CACHE_SIZE = 256


@functools.cache
def load_mean_embedding() -> np.ndarray:
    """Shipped, and not the library's own mean, or a library of dogs would have no match for "dog"."""
    return np.loadtxt(Path(__file__).with_name("typical_photo.txt")).ravel()


def compute_text_threshold(vector: np.ndarray) -> float:
    """The lowest cosine with this text's vector that is a match."""
    return round(max(MIN_TEXT_SCORE, float(vector @ load_mean_embedding()) + MARGIN_OVER_MEAN), 3)


class TextEmbedder:
    """Loads the encoder at first use. Safe to call from several threads."""

    def __init__(self, settings: Settings) -> None:
        self._trunks_dir = settings.trunks_dir
        self._lock = threading.Lock()
        self.embed_text = functools.lru_cache(TEXT_CACHE_SIZE)(self._compute_embedding)

    @functools.cached_property
    def _encoder(self) -> "TextEncoder":
        from scenetag.workers.models.siglip.text_encoder import TextEncoder  # tokenizers is slow to import.

        return TextEncoder(self._trunks_dir)

    def _compute_embedding(self, text: str) -> QueryEmbedding:
        if not (words := " ".join(validate_text(text, "A text").split())):
            raise InvalidQueryError("The text is empty. Say what the photos should show.")
        with self._lock:
            if not self._encoder.is_within_token_limit(words):
                from scenetag.workers.models.siglip.text_encoder import TOKENS

                raise InvalidQueryError(
                    f"A text may have at most {TOKENS - 1} tokens, which is about 45 English words."
                )
            (vector,) = self._encoder.embed_texts([words])
        return QueryEmbedding(format_vector(vector), SIGLIP.version, default_min_score=compute_text_threshold(vector))
