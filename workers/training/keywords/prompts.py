"""The text embedding of each tag's prompt."""

import itertools

import numpy as np

from scenetag.pipeline.progress import track_progress
from scenetag.pipeline.tags.vocabulary import Vocabulary, VocabularyEntry
from scenetag.workers.models.siglip.text_encoder import BATCH_SIZE, TextEncoder
from scenetag.workers.training.features import FeatureCache, load_features, save_features


def build_prompt(entry: VocabularyEntry) -> str:
    return f"this is a photo of {entry.tag} ({entry.sense})." if entry.sense else f"this is a photo of {entry.tag}."


def embed_prompts(cache: FeatureCache, vocabulary: Vocabulary) -> np.ndarray:
    """Returns [tag, 768]. Each prompt is cached, so an edit to the vocabulary embeds only its new tags."""
    prompts = map(build_prompt, vocabulary.entries.values())
    paths = {prompt: cache.get_cache_path(f"{TextEncoder.version}-text", prompt.encode()) for prompt in prompts}
    if missing := [prompt for prompt, path in paths.items() if not path.exists()]:
        encoder = TextEncoder(cache.settings.trunks_dir)
        for batch in track_progress([*itertools.batched(missing, BATCH_SIZE)], f"{len(missing):,} text prompts"):
            for prompt, embedding in zip(batch, encoder.embed_texts(batch), strict=True):
                save_features(paths[prompt], [embedding])
    return np.stack([load_features(path)[0].numpy() for path in paths.values()])
