"""`scenetag eval search`: recall of each caption's photo among all photos of the dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scenetag.pipeline.progress import track_progress
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.siglip.text_encoder import BATCH_SIZE, TextEncoder
from scenetag.workers.training.features import FeatureCache, load_features, save_features
from scenetag.workers.training.metrics import compute_percent

RECALL_CUTOFFS = (1, 5, 10)


def evaluate_search(cache: FeatureCache, captions: Mapping[Path, Sequence[str]]) -> list[dict[str, Any]]:
    """Returns one row of recall percentages. Photos and captions are embedded by the inference code."""
    photos = torch.nn.functional.normalize(cache.embed_photos(SIGLIP, list(captions))).numpy()
    texts = [text for photo_captions in captions.values() for text in photo_captions]
    target_indices = [index for index, photo_captions in enumerate(captions.values()) for _ in photo_captions]
    scores = _embed_captions(cache, texts) @ photos.T
    # A tie is ranked above the correct photo.
    ranks = (scores >= scores[np.arange(len(texts)), target_indices, None]).sum(axis=1)
    recalls = {f"recall_at_{cutoff}": compute_percent((ranks <= cutoff).mean()) for cutoff in RECALL_CUTOFFS}
    return [{"photos": len(photos), "captions": len(texts), **recalls}]


def _embed_captions(cache: FeatureCache, texts: Sequence[str]) -> np.ndarray:
    """Caches each batch, so an interrupted job resumes and a run at another precision embeds only the photos."""
    encoder = TextEncoder(cache.settings.trunks_dir)
    vectors = []
    for start in track_progress(range(0, len(texts), BATCH_SIZE), f"SigLIP text, {len(texts):,} captions"):
        batch = texts[start : start + BATCH_SIZE]
        file = cache.get_cache_path(f"{SIGLIP.version}-captions", repr(batch).encode())
        if not file.exists():
            save_features(file, [torch.from_numpy(encoder.embed_texts(batch))])
        vectors.append(load_features(file)[0].numpy())
    return np.concatenate(vectors)
