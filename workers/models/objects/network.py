"""OverFeat as one module, from pixels to top-scoring windows, so the runtime returns only a few kilobytes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from scenetag.workers.models.model_directory import ModelDirectory
from scenetag.workers.models.objects.head import Heads, Neck

MAX_WINDOWS = 400

# The output of `Heads` at one scale: logits and edges.
HeadOutput = tuple[Tensor, Tensor]


def build_module_dict(neck: Neck, heads: Heads) -> nn.Module:
    """Returns the modules under the key prefixes that their weights have in a model directory."""
    return nn.ModuleDict({"neck": neck, "heads": heads})


def load_heads(model_directory: ModelDirectory) -> tuple[Neck, Heads]:
    neck, heads = Neck(), Heads(model_directory.description["members"], len(model_directory.description["classes"]))
    weights = {name: torch.from_numpy(array) for name, array in model_directory.load_weights().items()}
    build_module_dict(neck, heads).requires_grad_(False).load_state_dict(weights)
    return neck, heads


def select_best_windows(head_outputs: Sequence[HeadOutput]) -> tuple[Tensor, ...]:
    """Selects the MAX_WINDOWS (window, class) pairs with the highest mean member score over all scales.

    Returns the windows, labels, logits and edges for `voting.find_candidates`, each with the photo as first axis.
    """
    logits, edges = (
        torch.cat([part.flatten(2, 3) for part in parts], dim=2) for parts in zip(*head_outputs, strict=True)
    )
    _, members, _, classes = logits.shape
    mean_scores = logits.sigmoid().mean(dim=1).flatten(1)
    top_indices = mean_scores.topk(min(MAX_WINDOWS, mean_scores.shape[1])).indices
    windows = top_indices // classes
    return (
        windows,
        top_indices - windows * classes,
        logits.flatten(2).gather(2, top_indices[:, None].expand(-1, members, -1)),
        edges.gather(2, windows[:, None, :, None].expand(-1, members, -1, 4)),
    )


def convert_to_arrays(batch: Sequence[Tensor]) -> list[np.ndarray]:
    return [part.cpu().numpy() for part in batch]


class OverFeat(nn.Module):
    def __init__(self, backbone: nn.Module, model_directory: ModelDirectory) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck, self.heads = load_heads(model_directory)

    def forward(self, *scales: Tensor) -> tuple[Tensor, ...]:
        return select_best_windows([self.heads(self.neck(*self.backbone(pixels))) for pixels in scales])
