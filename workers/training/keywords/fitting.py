"""Fits the keyword head's linear probe and calibrator."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from scenetag.pipeline.tags.vocabulary import Vocabulary
from scenetag.workers.models.keywords.hierarchy import TagHierarchy
from scenetag.workers.models.keywords.signals import TagEvidence

RIDGE_PENALTY = 0.4
MIN_PROBE_EXAMPLES = 3
HIDDEN_UNITS = 32
STEP_COUNT = 2000
BATCH_SIZE = 64
LEARNING_RATE = 0.02
# On each tag's own bias and slope, so that a tag with few examples relies on the shared calibrator.
TAG_PENALTY = 3


@dataclass(frozen=True)
class FittedHead:
    weights: dict[str, np.ndarray]
    # Of the training photos, each as if it had been left out of the probe's training set.
    evidence: TagEvidence


def fit_keyword_head(
    vocabulary: Vocabulary, prompts: np.ndarray, embeddings: np.ndarray, labels: np.ndarray, *, seed: int
) -> FittedHead:
    """`labels` is boolean [photo, tag, (is true, is salient)].

    The calibrator learns from leave-one-out scores. A photo whose tag no other photo has thus teaches it to score the
    tags that have no training photo at all.
    """
    is_true = labels[..., 0]
    example_counts = is_true.sum(axis=0).astype(np.float32)
    is_probed = example_counts >= MIN_PROBE_EXAMPLES
    weight, bias, left_out_scores = fit_probe(embeddings, labels[:, is_probed].mean(axis=-1, dtype=np.float32))
    left_out_counts = example_counts - is_true
    probe_scores = np.zeros_like(left_out_counts)
    probe_scores[:, is_probed] = left_out_scores
    mean_embedding = embeddings.mean(axis=0)
    evidence = TagEvidence(
        TagHierarchy(vocabulary),
        probe_scores=probe_scores * (left_out_counts >= MIN_PROBE_EXAMPLES),
        cosines=embeddings @ prompts.T,
        mean_cosines=prompts @ mean_embedding,
        example_counts=left_out_counts,
    )
    weights = {
        "prompts": prompts,
        "mean_embedding": mean_embedding,
        # Weights are stored in half precision.
        "example_counts": np.minimum(example_counts, np.finfo(np.float16).max),
        "probe.mask": is_probed,
        "probe.weight": weight,
        "probe.bias": bias,
    }
    return FittedHead(weights | _fit_calibrator(evidence, labels, seed), evidence)


def fit_probe(embeddings: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ridge regression. Returns its weight [tag, 768], bias [tag] and leave-one-out predictions [photo, tag]."""
    mean_embedding = embeddings.mean(axis=0)
    centered = embeddings - mean_embedding
    gram = centered.T @ centered + RIDGE_PENALTY * np.eye(centered.shape[1])
    projection = np.linalg.solve(gram, centered.T).astype(np.float32)
    weight = (projection @ targets).T
    bias = targets.mean(axis=0) - weight @ mean_embedding
    leverages = (centered * projection.T).sum(axis=1, keepdims=True) + 1 / len(embeddings)
    return weight, bias, targets - (targets - embeddings @ weight.T - bias) / (1 - leverages)


def _fit_calibrator(evidence: TagEvidence, labels: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Minimizes the log loss of the function that `KeywordHead.compute_logits` evaluates."""
    candidates = evidence.select_candidates()
    raw_signals = torch.from_numpy(evidence.compute_signals(candidates))
    std, mean = torch.std_mean(raw_signals, dim=(0, 1))
    std = std.clamp(min=1e-3)
    signals, tags = (raw_signals - mean) / std, torch.from_numpy(candidates)
    targets = torch.from_numpy(np.take_along_axis(labels, candidates[..., None], axis=1)).float()

    torch.manual_seed(seed)
    photo_count, tag_count, output_count = labels.shape
    hidden, output = nn.Linear(signals.shape[-1], HIDDEN_UNITS), nn.Linear(HIDDEN_UNITS, output_count)
    per_tag = nn.ParameterDict({name: torch.zeros(tag_count, output_count) for name in ("bias", "slope")})
    calibrator = nn.ModuleDict({"hidden": hidden, "output": output, "tags": per_tag})
    optimizer = torch.optim.Adam(calibrator.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEP_COUNT)
    for batch in torch.randint(photo_count, (STEP_COUNT, BATCH_SIZE)):
        logits = output(hidden(signals[batch]).relu())
        logits = logits + per_tag["bias"][tags[batch]] + per_tag["slope"][tags[batch]] * signals[batch, :, :1]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, targets[batch], reduction="sum") / BATCH_SIZE
        penalty = torch.stack([values.square().sum() for values in per_tag.values()]).sum()
        optimizer.zero_grad()
        (loss + TAG_PENALTY * penalty / photo_count).backward()
        optimizer.step()
        schedule.step()
    tensors = {"signals.mean": mean, "signals.std": std, **calibrator.state_dict()}
    return {name: tensor.numpy() for name, tensor in tensors.items()}
