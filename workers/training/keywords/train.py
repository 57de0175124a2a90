"""`scenetag train keywords`: fits the keyword head and the object verifier, and writes a model directory."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.vocabulary import read_vocabulary
from scenetag.workers.models.backbones import HEADS_DIRECTORY
from scenetag.workers.models.keywords.directory import VOCABULARY_FILE, KeywordModelDirectory
from scenetag.workers.models.keywords.head import KeywordHead
from scenetag.workers.models.keywords.model import EMBEDDING_MODEL, hash_vocabulary
from scenetag.workers.models.keywords.signals import TagEvidence
from scenetag.workers.models.keywords.verifier import Proposals, compute_verifier_signals
from scenetag.workers.models.objects.detector import Detector
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.inference import run_cached_models
from scenetag.workers.training.keywords.datasets import LabeledPhoto, build_label_matrix
from scenetag.workers.training.keywords.fitting import fit_keyword_head
from scenetag.workers.training.keywords.prompts import embed_prompts
from scenetag.workers.training.optimization import fit_parameters

MIN_PHOTOS = 10

log = logging.getLogger(__name__)


def train_keywords(
    cache: FeatureCache,
    photos: Sequence[LabeledPhoto],
    vocabulary_file: Path | None,
    output_directory: Path,
    *,
    seed: int,
) -> KeywordModelDirectory:
    vocabulary_file = vocabulary_file or HEADS_DIRECTORY / KeywordModelDirectory.kind / VOCABULARY_FILE
    vocabulary = read_vocabulary(vocabulary_file)
    labels, unknown_names = build_label_matrix(vocabulary, photos)
    if (labeled_count := labels.any(axis=(1, 2)).sum()) < MIN_PHOTOS:
        raise ScenetagError(f"Training needs {MIN_PHOTOS} photos with tags of the vocabulary; found {labeled_count}.")
    if unknown_names:
        log.warning("Ignoring %d labels that the vocabulary lacks, such as %r.", len(unknown_names), min(unknown_names))

    registry = ModelRegistry(cache.settings)
    outputs = run_cached_models(cache, registry, [photo.path for photo in photos], [EMBEDDING_MODEL])
    embeddings = np.stack([result.embeddings[EMBEDDING_MODEL] for result in outputs])
    fitted = fit_keyword_head(vocabulary, embed_prompts(cache, vocabulary), embeddings, labels, seed=seed)

    detector = Detector(ObjectModelDirectory.load_selected(cache.settings))
    complete_paths = [photo.path for photo in photos if photo.labels.lists_all_objects]
    detected = dict(zip(complete_paths, run_cached_models(cache, registry, complete_paths, ["objects"]), strict=True))
    proposals = [detector.propose_tags(detected[p.path].detections) if p.path in detected else {} for p in photos]
    verifier_weight = _fit_verifier(KeywordHead(vocabulary, fitted.weights), fitted.evidence, proposals, labels[..., 0])

    description = {
        "vocabulary": hash_vocabulary(vocabulary),
        "training": {"photos": len(photos), "verifier_photos": len(complete_paths), "seed": seed},
    }
    weights = fitted.weights | {"verifier.weight": verifier_weight}
    directory = KeywordModelDirectory.write(output_directory, description, weights)
    (output_directory / VOCABULARY_FILE).write_bytes(vocabulary_file.read_bytes())
    return directory


def _fit_verifier(
    head: KeywordHead, evidence: TagEvidence, proposals: Sequence[Proposals], is_true: np.ndarray
) -> np.ndarray:
    """Logistic regression, regularized toward the detector's own score, which it equals when there are no proposals."""
    keys, signal_array = compute_verifier_signals(head, evidence, proposals)
    signals = torch.from_numpy(signal_array)
    targets = torch.tensor([float(is_true[key.photo, key.tag_index]) for key in keys])
    prior = torch.eye(signals.shape[1])[0]

    def compute_loss(weights: Tensor) -> Tensor:
        log_loss = nn.functional.binary_cross_entropy_with_logits(signals @ weights, targets, reduction="sum")
        return (log_loss + 0.1 * (weights - prior).square().sum()) / (1 + len(targets))

    return fit_parameters(compute_loss, prior).numpy()
