"""Fits the scene head to SigLIP's predictions and the labels, and fits the two models' vote weights."""

import itertools
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scenetag.pipeline.progress import track_progress
from scenetag.workers.models.scenes.head import compute_entropy
from scenetag.workers.training.optimization import fit_parameters

UNLABELED = -100
FOLD_COUNT = 5
# Fraction of each category's mean score to subtract. Some prompts score high on every photo, but subtracting the full
# mean would also penalize common categories.
MEAN_SCORE_CORRECTION = 0.5
# In logits. It favors precision: a wrong scene tag on a close-up is worse than a missing tag on a scene.
NOT_SCENE_BIAS = 1.0
RIDGE_PENALTY = 2.0
BATCH_SIZE, EPOCHS, MIN_STEPS, LEARNING_RATE = 512, 14, 100, 0.02
# Weight of the label in a labeled photo's target. The rest is SigLIP's distribution, which encodes class similarity.
LABEL_WEIGHT = 0.3
MAX_MIXUP = 0.5
# Categories with few training photos are underpredicted. A full correction (1.0) overcompensates.
IMBALANCE_CORRECTION = 0.4
BALANCING_ITERATIONS = 12
TEMPERING_PENALTY = 10


def fit_scene_head(
    wrn: Tensor, siglip: Tensor, prompts: Tensor, labels: Tensor, unseen: Tensor, *, categories: int, seed: int
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the head's weights, and the vote weights and tempering, which are fitted on `unseen` photos only.

    `prompts` holds SigLIP's logit weights: `categories` rows for the scenes, then the rows of the non-scene classes.
    """
    torch.manual_seed(seed)
    # Weights the mean so that each category contributes equally, regardless of its photo count.
    scores = siglip @ prompts.T
    photo_weights = _compute_inverse_frequency(scores.softmax(dim=1)[:, :categories])
    siglip_bias = -MEAN_SCORE_CORRECTION * prompts @ (photo_weights @ siglip / photo_weights.sum())
    siglip_bias[categories:] += NOT_SCENE_BIAS
    teacher = scores + siglip_bias
    labeled = labels != UNLABELED
    # Without labels, the teacher's top prediction is the target.
    targets = (labels if labeled.any() else teacher.argmax(dim=1)).where(unseen, UNLABELED)

    folds, held_out = _assign_folds(labels.tolist(), len(prompts), seed), torch.empty_like(teacher)
    for fold in track_progress(folds.unique().tolist(), "Cross-validating"):
        in_training = folds != fold
        held_out[~in_training] = functional.linear(
            wrn[~in_training], *_distill_teacher(wrn[in_training], teacher[in_training], labels[in_training])
        )
    (solo_weight,) = _fit_vote_weights([held_out], targets)
    joint_weights = _fit_vote_weights([held_out, teacher], targets) if labeled.any() else [0.0, 1.0]

    weight, bias = _distill_teacher(wrn, teacher, labels)
    weights = {"scenes.weight": weight, "scenes.bias": bias, "search.weight": prompts, "search.bias": siglip_bias}
    votes = {"alone": {"scenes": solo_weight}, "joined": {"scenes": joint_weights[0], "search": joint_weights[1]}}
    tempering = {"alone": _fit_tempering(solo_weight * held_out, targets)}
    if labeled.any():
        tempering["joined"] = _fit_tempering(joint_weights[0] * held_out + joint_weights[1] * teacher, targets)
    return {name: tensor.numpy() for name, tensor in weights.items()}, {"votes": votes, "tempering": tempering}


def _compute_inverse_frequency(probabilities: Tensor) -> Tensor:
    """Returns, per photo, approximately 1 / (the photo count of its category)."""
    return probabilities @ (1 / (probabilities.sum(dim=0) + 2))


def _distill_teacher(inputs: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Initializes all categories by ridge regression on the teacher's logits, then refines with cross-entropy."""
    mean = inputs.mean(dim=0)
    centered = inputs - mean
    gram = centered.T @ centered + RIDGE_PENALTY * torch.eye(len(mean))
    weight, bias = torch.linalg.solve(gram, centered.T @ teacher).T.contiguous(), teacher.mean(dim=0)

    targets, labeled = teacher.softmax(dim=1), labels != UNLABELED
    targets[labeled] = targets[labeled].lerp(functional.one_hot(labels[labeled], len(bias)).float(), LABEL_WEIGHT)
    sampling_weights = _compute_inverse_frequency(targets).sqrt()
    optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()])
    steps = max(MIN_STEPS, EPOCHS * len(inputs) // BATCH_SIZE)
    for step in range(steps):
        indices, mixup = (
            torch.multinomial(sampling_weights, BATCH_SIZE, replacement=True),
            MAX_MIXUP * torch.rand(BATCH_SIZE, 1),
        )
        batch, batch_targets = (rows[indices].lerp(rows[indices.flip(0)], mixup) for rows in (centered, targets))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        functional.cross_entropy(functional.linear(batch, weight, bias), batch_targets).backward()
        optimizer.step()

    weight, bias = weight.detach(), bias.detach()
    logits, balancing_bias = functional.linear(centered, weight, bias), torch.zeros_like(bias)
    for _ in range(BALANCING_ITERATIONS):
        balancing_bias -= (logits + balancing_bias).log_softmax(dim=1).logsumexp(dim=0)
    return weight, bias + IMBALANCE_CORRECTION * (balancing_bias - balancing_bias.mean()) - weight @ mean


def _assign_folds(labels: list[int], category_count: int, seed: int) -> Tensor:
    """Returns each photo's fold. Whole categories are held out in the proportion that the labels lack categories.

    At inference the head sees categories without labeled photos, so per-photo folds would overestimate its accuracy.
    """
    rng = random.Random(seed)
    present = sorted(set(labels) - {UNLABELED})
    held_out_categories = rng.sample(present, int(len(present) * (1 - len(present) / category_count)))
    fold_by_category = dict(zip(held_out_categories, itertools.cycle(range(FOLD_COUNT))))
    return torch.tensor([fold_by_category.get(label, rng.randrange(FOLD_COUNT)) for label in labels])


def _fit_vote_weights(voter_logits: list[Tensor], targets: Tensor) -> list[float]:
    """Returns the positive weights on each voter's logits that minimize the cross-entropy."""
    has_target = targets != UNLABELED
    logits = torch.stack(voter_logits, dim=-1)[has_target]

    def compute_loss(log_votes: Tensor) -> Tensor:
        data_loss = functional.cross_entropy(logits @ log_votes.exp(), targets[has_target], reduction="sum")
        return (data_loss + log_votes.square().sum()) / len(logits)

    log_votes = fit_parameters(compute_loss, torch.zeros(len(voter_logits)))
    return [round(vote, 4) for vote in log_votes.exp().tolist()]


def _fit_tempering(logits: Tensor, targets: Tensor) -> list[float]:
    """Returns (intercept, slope): a photo's logits are scaled by exp(intercept + slope * prediction entropy)."""
    has_target = targets != UNLABELED
    logits = logits[has_target]
    entropies = torch.from_numpy(compute_entropy(logits.numpy()))

    def compute_loss(coefficients: Tensor) -> Tensor:
        tempered = logits * (coefficients[0] + coefficients[1] * entropies).exp()
        data_loss = functional.cross_entropy(tempered, targets[has_target], reduction="sum")
        return (data_loss + TEMPERING_PENALTY * coefficients.square().sum()) / len(logits)

    return [round(coefficient, 4) for coefficient in fit_parameters(compute_loss, torch.zeros(2)).tolist()]
