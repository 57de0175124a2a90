"""The model `search`: SigLIP 2 image embeddings, and the keywords that are derived from them."""

from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.keywords.model import EMBEDDING_MODEL, load_keyword_model
from scenetag.workers.models.spec import ModelSpec


def build_spec(settings: Settings) -> ModelSpec:
    keywords = load_keyword_model(settings).build_derivation()
    return ModelSpec(name=EMBEDDING_MODEL, version=SIGLIP.version, graph=Graph(SIGLIP), derivations=(keywords,))
