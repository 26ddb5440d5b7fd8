"""With DeepStack, a visual token's row also holds what is added after each of the decoder's first layers.

Text and hand tokens have zeros there, so that the decoder takes one block of rows whatever they are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deixis.runtime.types import Table


def widened(rows: NDArray[Any], width: int) -> NDArray[Any]:
    if rows.shape[-1] == width:
        return rows
    wide = np.zeros((*rows.shape[:-1], width), rows.dtype)
    wide[..., : rows.shape[-1]] = rows
    return wide


@dataclass(frozen=True)
class WideTable:
    table: Table
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[0], self.width

    def __getitem__(self, ids: Any, /) -> NDArray[np.floating]:
        return widened(self.table[ids], self.width)
