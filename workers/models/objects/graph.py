"""The graph of the object detector."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.objects.directory import ObjectModelDirectory

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class OverFeatGraph(Graph):
    """The backbone and the ensemble's heads at each scale. The outputs are those of `select_best_windows`."""

    directory: ObjectModelDirectory

    @property
    def variant(self) -> str:
        return self.directory.version

    def adapt_network(self, network: "nn.Module") -> "nn.Module":
        from scenetag.workers.models.objects.network import OverFeat

        return OverFeat(network, self.directory)
