"""The selected keyword model, and the derivation of keywords from the `search` embedding."""

import functools
import hashlib
import json
import weakref
from collections.abc import Sequence

import numpy as np

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags, ModelOutputs, TagConfiguration
from scenetag.pipeline.tags.vocabulary import Vocabulary, read_vocabulary
from scenetag.workers.models.keywords.directory import VOCABULARY_FILE, KeywordModelDirectory
from scenetag.workers.models.keywords.head import KeywordHead
from scenetag.workers.models.keywords.verifier import ObjectVerifier

EMBEDDING_MODEL = "search"
# Increment when a change to the signals, thresholds or selection changes the keywords or the verified object tags.
KEYWORD_RULES_VERSION = 1


def hash_vocabulary(vocabulary: Vocabulary) -> str:
    """Ignores comments, indentation width and line endings."""
    entries = [[*vars(entry).values()] for entry in vocabulary.entries.values()]
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]


def stack_embeddings(batch: Sequence[ModelOutputs]) -> np.ndarray:
    return np.stack([outputs.embeddings[EMBEDDING_MODEL] for outputs in batch])


class KeywordModel:
    """Parses the vocabulary and the weights at first use, because most commands need only the version."""

    def __init__(self, directory: KeywordModelDirectory) -> None:
        self._directory = directory
        self.version = f"{directory.version}+r{KEYWORD_RULES_VERSION}"

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        path = self._directory.path / VOCABULARY_FILE
        vocabulary = read_vocabulary(path)
        if hash_vocabulary(vocabulary) != self._directory.description["vocabulary"]:
            raise ScenetagError(
                f"{path} was edited after training. Run `scenetag train keywords` with it as --vocabulary."
            )
        return vocabulary

    @functools.cached_property
    def head(self) -> KeywordHead:
        return KeywordHead(self.vocabulary, self._weights)

    @functools.cached_property
    def verifier(self) -> ObjectVerifier:
        return ObjectVerifier(self.head, self._weights)

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        return self._directory.load_weights()

    def build_derivation(self) -> Derivation:
        return Derivation(
            name="keywords",
            version=self.version,
            kind="keyword",
            derive=self._derive_keywords,
            required_models=(EMBEDDING_MODEL,),
            load_vocabulary=lambda: self.vocabulary,
        )

    def _derive_keywords(self, batch: Sequence[ModelOutputs], _: TagConfiguration) -> list[DerivedTags]:
        return [*map(DerivedTags, self.head.predict_keywords(stack_embeddings(batch)))]


# The keyword and object derivations share one copy of the weights.
_MODELS_BY_VERSION = weakref.WeakValueDictionary[str, KeywordModel]()


def load_keyword_model(settings: Settings) -> KeywordModel:
    model = KeywordModel(KeywordModelDirectory.load_selected(settings))
    return _MODELS_BY_VERSION.setdefault(model.version, model)
