"""The window classifier and box regressor. Training and serving share this one definition."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from scenetag.workers.models.objects.windows import POOL, Offset

FINE_CHANNELS, REDUCED_CHANNELS, COARSE_CHANNELS = 1024, 64, 256
WIDTH, BOTTLENECK, BLOCKS = 192, 64, 3


class Neck(nn.Module):
    """Whitens the backbone's two feature maps and concatenates them at stride 16.

    It is fitted without labels and shared by all ensemble members.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Conv2d(FINE_CHANNELS, REDUCED_CHANNELS, 1)
        self.coarse = nn.Conv2d(COARSE_CHANNELS, COARSE_CHANNELS, 1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return stack_maps(self.fine(fine), self.coarse(coarse))


def stack_maps(fine: Tensor, coarse: Tensor) -> Tensor:
    return torch.cat([fine, functional.interpolate(coarse, scale_factor=2)], dim=1)


class _BottleneckBlock(nn.Module):
    def __init__(self, members: int) -> None:
        super().__init__()
        self.members = members
        self.narrow = nn.Conv2d(members * WIDTH, members * BOTTLENECK, 1, groups=members)
        self.context = nn.Conv2d(members * BOTTLENECK, members * BOTTLENECK, 3, groups=members)
        self.widen = nn.Conv2d(members * BOTTLENECK, members * WIDTH, 1, groups=members)

    def forward(self, windows: Tensor, dilation: int) -> Tensor:
        context = functional.conv2d(
            self.narrow(windows).relu_(),
            self.context.weight,
            self.context.bias,
            padding=dilation,
            dilation=dilation,
            groups=self.members,
        )
        return functional.relu(windows + self.widen(context.relu_()))


class Heads(nn.Module):
    """An ensemble of independent members, stored as convolution groups so that one forward pass runs them all."""

    def __init__(self, members: int, classes: int) -> None:
        super().__init__()
        self.members = members
        self.classes = classes
        self.stem = nn.Conv2d(REDUCED_CHANNELS + COARSE_CHANNELS, members * WIDTH, 1)
        self.blocks = nn.ModuleList(_BottleneckBlock(members) for _ in range(BLOCKS))
        self.classifier = nn.Conv2d(members * WIDTH, members * classes, 1, groups=members)
        self.regressor = nn.Conv2d(members * WIDTH, members * 4, 1, groups=members)

    @classmethod
    def concatenate_members(cls, members: Sequence["Heads"]) -> "Heads":
        heads = cls(len(members), members[0].classes)
        states = [member.state_dict() for member in members]
        heads.load_state_dict({name: torch.cat([state[name] for state in states]) for name in states[0]})
        return heads

    def forward(self, cells: Tensor, offset: Offset = None) -> tuple[Tensor, Tensor]:
        """Returns logits [photo, member, row, column, class] and edges [photo, member, row, column, 4].

        The edges are (x0, y0, x1, y1) relative to the window's center, as fractions of the photo's size. There is no
        background class: a background window has a low logit for every class.
        """
        side_cells = cells.shape[-1]
        if offset is None:
            pooled, dilation = functional.max_pool2d(cells, POOL, stride=1), POOL
        else:
            pooled, dilation = functional.max_pool2d(cells[..., offset[0] :, offset[1] :], POOL), 1
        windows = self.stem(pooled).relu_()
        for block in self.blocks:
            windows = block(windows, dilation)

        def split_by_member(maps: Tensor) -> Tensor:
            # Converts to float32: half precision would quantize box coordinates and tie the scores of many windows.
            return torch.unflatten(maps.float(), 1, (self.members, -1)).permute(0, 1, 3, 4, 2)

        # Distance from the window's center to each edge. The minimum is -1 cell, for an object between two centers.
        edge_distances = (3 * split_by_member(self.regressor(windows)).clamp(max=4).exp() - 1) / side_cells
        return split_by_member(self.classifier(windows)), torch.cat(
            [-edge_distances[..., :2], edge_distances[..., 2:]], dim=-1
        )
