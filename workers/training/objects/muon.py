"""The Muon optimizer for convolutions. PyTorch's accepts only matrices and uses bfloat16, which is slow on a CPU."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4


class Muon:
    """Orthogonalizes the momentum, so all update directions have equal magnitude and training needs fewer epochs."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self._momenta = [(weight, torch.zeros_like(weight)) for weight in weights]
        self._weight_decay = weight_decay

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Applies one update. `learning_rate` is on AdamW's scale."""
        for weight, momentum in self._momenta:
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            update = _orthogonalize_matrix(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
            weight.mul_(1 - learning_rate * self._weight_decay)
            weight.sub_(update.reshape(weight.shape), alpha=learning_rate * 0.2 * max(update.shape) ** 0.5)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
