"""The model `objects`: OverFeat detections, and the object tags that are derived from them."""

import functools
from collections.abc import Sequence

from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags, ModelOutputs, TagConfiguration
from scenetag.pipeline.tags.groups import derive_object_groups
from scenetag.workers.models.backbones import DETR_RESNET
from scenetag.workers.models.keywords.model import EMBEDDING_MODEL, KeywordModel, load_keyword_model, stack_embeddings
from scenetag.workers.models.objects.detector import Detector
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.objects.graph import OverFeatGraph
from scenetag.workers.models.spec import ModelSpec

# Increment when a change to voting, merging or scoring changes the detections. Every photo is then read again.
DETECTOR_RULES_VERSION = 3
# Increment when a change to the tag thresholds or groups changes the tags. They are derived from stored detections.
TAG_RULES_VERSION = 1


def build_spec(settings: Settings) -> ModelSpec:
    directory = ObjectModelDirectory.load_selected(settings)
    detector = Detector(directory)
    keyword_model = load_keyword_model(settings)
    derivation = Derivation(
        name="object tags",
        version=f"r{TAG_RULES_VERSION}+{keyword_model.version}",
        kind="object",
        derive=functools.partial(_derive_objects, detector, keyword_model),
        required_models=("objects",),
        optional_models=(EMBEDDING_MODEL,),
    )
    return ModelSpec(
        name="objects",
        version=f"{DETR_RESNET.version}+{directory.version}+r{DETECTOR_RULES_VERSION}",
        graph=OverFeatGraph(DETR_RESNET, tuple(detector.scales), directory=directory),
        detect=detector.detect,
        derivations=(derivation,),
    )


def _derive_objects(
    detector: Detector, keyword_model: KeywordModel, batch: Sequence[ModelOutputs], _: TagConfiguration
) -> list[DerivedTags]:
    if EMBEDDING_MODEL in batch[0].models:
        proposals = [detector.propose_tags(outputs.detections) for outputs in batch]
        tags_by_photo = keyword_model.verifier.verify_tags(stack_embeddings(batch), proposals)
    else:
        tags_by_photo = [detector.derive_tags(outputs.detections) for outputs in batch]
    return [DerivedTags(tags, derive_object_groups(tags)) for tags in tags_by_photo]
