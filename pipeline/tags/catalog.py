"""The installed models as plain records, and the evaluation of their derivations. Needs no database."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scenetag.pipeline.errors import UnreadablePhotoError
from scenetag.pipeline.records import InferenceResult, Versions
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags, ModelOutputs, TagConfiguration
from scenetag.pipeline.tags.isolation import DerivationOutcome, derive_isolating_errors


@dataclass(frozen=True, kw_only=True)
class ModelCatalog:
    """All that `pipeline` knows about models. `ModelRegistry.catalog` builds it from the `ModelSpec`s."""

    # Of every model and derivation.
    versions: Versions
    embedding_models: tuple[str, ...]
    # The model whose outputs are the rows of `ledger.detections`.
    detection_model: str | None
    derivations: tuple[Derivation, ...]

    def get_usable_models(self, stored_versions: Versions) -> frozenset[str]:
        """Returns the models whose outputs derivations can read, given the versions that a content has.

        A head needs embeddings of the current version, but detections of any version have the same meaning.
        """
        return frozenset(
            model
            for model, version in stored_versions.items()
            if model == self.detection_model or version == self.versions.get(model)
        )

    def get_required_versions(self, derivation: Derivation) -> Versions:
        """Returns the versions of those of the derivation's required models whose outputs must be current."""
        return {model: self.versions[model] for model in derivation.required_models if model != self.detection_model}

    def apply_derivation(
        self, derivation: Derivation, outputs: Mapping[int, ModelOutputs], configuration: TagConfiguration
    ) -> dict[int, DerivationOutcome]:
        """Returns the tags or the error under the keys of `outputs`, omitting the items that lack a required model.

        The derivation receives only the outputs that it declares, so fresh and stored outputs give equal results.
        """
        batches: dict[frozenset[str], dict[int, ModelOutputs]] = defaultdict(dict)
        for key, item in outputs.items():
            if derivation.is_applicable(item.models):
                models = item.models & derivation.input_models
                embeddings = {model: vector for model, vector in item.embeddings.items() if model in models}
                detections = item.detections if self.detection_model in models else []
                batches[models][key] = ModelOutputs(models, embeddings, detections)
        results: dict[int, DerivationOutcome] = {}
        for batch in batches.values():
            outcomes = derive_isolating_errors(derivation, [*batch.values()], configuration)
            for key, outcome in zip(batch, outcomes, strict=True):
                results[key] = (
                    outcome.apply_mapping(configuration.tag_mapping) if isinstance(outcome, DerivedTags) else outcome
                )
        return results

    def derive_tags(
        self, results: Sequence[InferenceResult], configuration: TagConfiguration | None = None
    ) -> list[dict[str, DerivedTags]]:
        """Returns, by tag kind, the tags that the ledger would store for each of `results`."""
        tags_by_kind, errors = self.try_derive_tags(results, configuration or TagConfiguration())
        if errors:
            raise errors[min(errors)]
        return tags_by_kind

    def try_derive_tags(
        self, results: Sequence[InferenceResult], configuration: TagConfiguration
    ) -> tuple[list[dict[str, DerivedTags]], dict[int, UnreadablePhotoError]]:
        """As `derive_tags`, but also returns the errors by index instead of raising one."""
        outputs = {
            index: ModelOutputs(result.models, result.embeddings, result.detections)
            for index, result in enumerate(results)
        }
        tags_by_kind: list[dict[str, DerivedTags]] = [{} for _ in results]
        errors = {}
        for derivation in self.derivations:
            for index, derived in self.apply_derivation(derivation, outputs, configuration).items():
                if isinstance(derived, DerivedTags):
                    tags_by_kind[index][derivation.kind] = derived
                else:
                    errors[index] = derived
        return tags_by_kind, errors
