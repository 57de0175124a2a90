"""Window geometry. It uses only NumPy, because CPU inference does not import PyTorch."""

from collections.abc import Sequence

import numpy as np

STRIDE = 16
POOL = 2
# Minimum object size (geometric mean of the sides) at a reduced scale. Boxes of smaller objects are imprecise there,
# and would only duplicate or degrade those of the largest scale.
MIN_CELLS_WHEN_REDUCED = 4

# The pooling origin in cells, as (row, column). None computes all offsets at once: the fine stride.
Offset = tuple[int, int] | None


def compute_window_centers(side_cells: int, offset: Offset = None) -> np.ndarray:
    """Returns [window, (x, y)] in row-major order, from 0 to 1.

    Cell n is centered on pixel 16n, and a window pools cells n and n + 1.
    """
    coordinates = (np.arange(side_cells - 1, dtype=np.float32) + 0.5) / side_cells
    y_centers, x_centers = (
        (coordinates, coordinates)
        if offset is None
        else (coordinates[offset[0] :: POOL], coordinates[offset[1] :: POOL])
    )
    return np.stack(np.meshgrid(x_centers, y_centers), axis=-1).reshape(-1, 2)


def compute_window_layout(sides: Sequence[int], offset: Offset = None) -> np.ndarray:
    """Returns [window, (x, y, minimum object size, pooling offset index)], concatenated over all scales.

    Positions and sizes are from 0 to 1.
    """
    layouts = []
    for side in sides:
        centers = compute_window_centers(side // STRIDE, offset)
        min_size = 0 if side == max(sides) else MIN_CELLS_WHEN_REDUCED * STRIDE / side
        columns, rows = (centers * (side // STRIDE)).astype(int).T % POOL
        extra_columns = np.broadcast_arrays(min_size, rows * POOL + columns)
        layouts.append(np.column_stack([centers, *extra_columns]).astype(np.float32))
    return np.concatenate(layouts)
