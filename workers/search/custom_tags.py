"""Fits a custom tag's definition to the current embeddings."""

import numpy as np

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.search.custom_tags import CustomTagDefinition, CustomTagRule, average_example_embeddings
from scenetag.pipeline.search.vectors import format_vector
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.search.query_embeddings import TextEmbedder, load_mean_embedding

EXAMPLES_THRESHOLD = 0.4
# Each takes the score to about 0.9 for a clear match.
TEXT_SLOPE, EXAMPLES_SLOPE = 60, 6


def fit_rule(database: Database, text_embedder: TextEmbedder, definition: CustomTagDefinition) -> CustomTagRule | None:
    """Returns None while the definition's examples have no embeddings of the installed version."""
    if definition.text is not None:
        embedding = text_embedder.embed_text(definition.text)
        threshold = embedding.default_min_score if definition.threshold is None else definition.threshold
        return CustomTagRule(embedding.version, embedding.vector, 0, threshold, TEXT_SLOPE)
    if (mean := average_example_embeddings(database, definition, SIGLIP.version)) is None:
        return None
    # The similarity is 0 for a typical photo and 1 for the examples. A plain cosine would reward what all photos share.
    direction = np.array(mean) - load_mean_embedding()
    vector = direction / (direction @ direction)
    threshold = EXAMPLES_THRESHOLD if definition.threshold is None else definition.threshold
    return CustomTagRule(
        SIGLIP.version, format_vector(vector), -float(vector @ load_mean_embedding()), threshold, EXAMPLES_SLOPE
    )
