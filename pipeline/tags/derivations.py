"""Derivations: pure, batched, versioned functions from model outputs to the tags of one kind."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from scenetag.pipeline.records import Detection
from scenetag.pipeline.tags.tag_mapping import TagMapping, map_scores, map_tag
from scenetag.pipeline.tags.taxonomy import SceneMapping, compute_mapping_version, load_default_mapping
from scenetag.pipeline.tags.vocabulary import Vocabulary


@dataclass(frozen=True)
class TagConfiguration:
    """The library-wide user settings that derivations read. The defaults are those of a new library."""

    scene_mapping: SceneMapping = field(default_factory=load_default_mapping)
    # `ModelCatalog.apply_derivation` applies it to the results of every derivation.
    tag_mapping: TagMapping = field(default_factory=dict)

    def get_scene_tag(self, category: str) -> str | None:
        """Returns the tag that a Places365 category gives after both mappings."""
        tag = self.scene_mapping.get(category)
        return map_tag(tag, self.tag_mapping) if tag else None


@dataclass(frozen=True)
class ModelOutputs:
    """The usable outputs of `models` for one content."""

    models: frozenset[str]
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    # In descending order of score.
    detections: list[Detection] = field(default_factory=list)


@dataclass(frozen=True)
class DerivedTags:
    """The result of one derivation for one content. `tags` and `groups` map a name to its score."""

    tags: dict[str, float]
    groups: dict[str, float] = field(default_factory=dict)
    # (category, score) rows of the view `scenes`, by rank. None leaves those rows unchanged.
    scenes: list[tuple[str, float]] | None = None

    def apply_mapping(self, mapping: TagMapping) -> "DerivedTags":
        if not mapping:
            return self
        return replace(self, tags=map_scores(self.tags, mapping), groups=map_scores(self.groups, mapping))


class DeriveFunction(Protocol):
    def __call__(self, batch: Sequence[ModelOutputs], configuration: TagConfiguration, /) -> Sequence[DerivedTags]:
        """Returns one result for each item of `batch`, which is not empty and whose items have equal `models`."""


@dataclass(frozen=True, kw_only=True)
class Derivation:
    # The key in `ledger.versions` and `ledger.contents.derivations`.
    name: str
    # Must change whenever `derive` or its inputs do. Stored contents are then derived again.
    version: str
    # The value of `tags.kind` that this derivation owns.
    kind: str
    derive: DeriveFunction
    # A content without usable outputs (`ModelCatalog.get_usable_models`) of all of these keeps its previous tags.
    required_models: tuple[str, ...]
    # Passed to `derive` where usable outputs exist.
    optional_models: tuple[str, ...] = ()
    # Identifies the part of the configuration that `derive` reads, if any.
    compute_configuration_version: Callable[[TagConfiguration], str] | None = None
    # Returns the parents and synonyms of this kind's tags, which are published when `version` is adopted.
    load_vocabulary: Callable[[], Vocabulary] | None = None

    @property
    def input_models(self) -> frozenset[str]:
        return frozenset(self.required_models + self.optional_models)

    def is_applicable(self, available_models: Collection[str]) -> bool:
        return all(model in available_models for model in self.required_models)

    def compute_fingerprint(self, configuration: TagConfiguration) -> str:
        """Returns the value that is stored with each content. A content with a different one is stale."""
        parts = [self.version]
        if self.compute_configuration_version:
            parts.append(self.compute_configuration_version(configuration))
        if configuration.tag_mapping:
            parts.append(f"tag-{compute_mapping_version(configuration.tag_mapping)}")
        return " ".join(parts)
