"""A tiny keyword derivation with its own vocabulary, which replaces the shipped one."""

from dataclasses import replace

from scenetag.pipeline.tags.derivations import Derivation, DerivedTags
from scenetag.pipeline.tags.vocabulary import Vocabulary, VocabularyEntry
from tests.support.tiny_model import TINY_COMPONENTS, create_tiny_registry

PARENTS = {"animal": (), "pet": (), "mammal": ("animal",), "dog": ("mammal", "pet"), "beagle": ("dog",), "kite": ()}
KEYWORDS = {"animal": 0.99, "pet": 0.98, "mammal": 0.97, "dog": 0.96, "beagle": 0.7}


def build_vocabulary(parents=PARENTS):
    return Vocabulary(
        [VocabularyEntry(tag, "", names, ("doggy",) * (tag == "dog"), False, False) for tag, names in parents.items()]
    )


def build_components(version="1", parents=PARENTS, **components):
    """Every photo gets KEYWORDS. The object tags are the tiny model's labels `dog` and the photo's size."""
    keywords = Derivation(
        name="keywords",
        version=version,
        kind="keyword",
        derive=lambda batch, _: [DerivedTags(KEYWORDS) for _ in batch],
        required_models=("search",),
        load_vocabulary=lambda: build_vocabulary(parents),
    )

    def create_registry(settings):
        registry = create_tiny_registry(settings)
        derivations = [item for item in registry.catalog.derivations if item.kind != keywords.kind]
        registry.versions[keywords.name] = version
        registry.catalog = replace(registry.catalog, derivations=(*derivations, keywords))
        return registry

    return replace(TINY_COMPONENTS, create_registry=create_registry, **components)
