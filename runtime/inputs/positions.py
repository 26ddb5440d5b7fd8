"""The rotary positions of a prompt's tokens."""

import numpy as np
from numpy.typing import NDArray

from deixis.runtime.inputs.prompt import VISUAL, Ids

Positions = NDArray[np.int32]
"""One for each token, or in M-RoPE three: its time, its row and its column."""


def positions_of(ids: Ids, grid: tuple[int, int] | None) -> Positions:
    """Of a whole prompt. With no `grid`, each is the token's index."""
    return np.arange(len(ids), dtype=np.int32) if grid is None else grid_positions(ids == VISUAL, grid, 0)


def grid_positions(visual: NDArray[np.bool_], grid: tuple[int, int], first: int) -> Positions:
    """A frame's tokens share one time, and count their rows and columns from it.

    The next token follows the largest of those. Any token that is not `visual` has the same in all three.
    """
    rows, columns = grid
    cell = np.where(visual, (np.cumsum(visual) - 1) % (rows * columns), 0)
    advance = np.where(visual, max(grid) * (cell == rows * columns - 1), 1)
    time = first + np.cumsum(advance) - advance
    return np.stack([time, time + cell // columns, time + cell % columns], 1).astype(np.int32)
