"""L-BFGS fitting of a few parameters, such as temperatures and vote weights."""

from collections.abc import Callable

import torch
from torch import Tensor


def fit_parameters(compute_loss: Callable[[Tensor], Tensor], initial_values: Tensor) -> Tensor:
    parameters = initial_values.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([parameters], max_iter=60, line_search_fn="strong_wolfe")

    def evaluate_loss() -> float:
        optimizer.zero_grad()
        loss = compute_loss(parameters)
        loss.backward()
        return loss.item()

    optimizer.step(evaluate_loss)
    return parameters.detach()
