"""The model `scenes`: a residual network's embedding, and the scene tags that are derived from it."""

import functools
from collections.abc import Sequence

import numpy as np

from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags, ModelOutputs, TagConfiguration
from scenetag.pipeline.tags.groups import derive_scene_groups
from scenetag.pipeline.tags.taxonomy import compute_mapping_version, derive_scene_tags, load_default_mapping
from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.scenes.head import SceneHead
from scenetag.workers.models.spec import ModelSpec

STORED_CATEGORIES = 5


def build_spec(settings: Settings) -> ModelSpec:
    directory = SceneModelDirectory.load_selected(settings)
    backbone = directory.get_scene_backbone()
    derivation = Derivation(
        name="scene head",
        version=f"{directory.version}+{compute_mapping_version(load_default_mapping())}",
        kind="scene",
        derive=functools.partial(_derive_scenes, SceneHead(directory)),
        required_models=("scenes",),
        optional_models=("search",),
        compute_configuration_version=lambda configuration: compute_mapping_version(configuration.scene_mapping),
    )
    return ModelSpec(name="scenes", version=backbone.version, graph=Graph(backbone), derivations=(derivation,))


def _derive_scenes(
    head: SceneHead, batch: Sequence[ModelOutputs], configuration: TagConfiguration
) -> list[DerivedTags]:
    embeddings = {model: np.stack([outputs.embeddings[model] for outputs in batch]) for model in batch[0].models}
    probabilities = head.predict_probabilities(embeddings)
    top_indices = np.argsort(-probabilities, kind="stable")[:, :STORED_CATEGORIES].tolist()
    scenes = [
        [(head.categories[index], float(row[index])) for index in indices]
        for row, indices in zip(probabilities, top_indices, strict=True)
    ]
    tags = derive_scene_tags(probabilities, head.categories, configuration.scene_mapping)
    groups = derive_scene_groups(probabilities, head.categories)
    return [DerivedTags(*values) for values in zip(tags, groups, scenes, strict=True)]
