"""Pack sequences into a tree, so that a prefix which they share is computed once.

Each token attends to just its own sequence's past, at its own position, so the result is that of running
the sequences one by one.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Tree:
    """A token is an id, or any other key that stands for an embedding."""

    tokens: list[Hashable] = field(default_factory=list)
    positions: list[Any] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    _nodes: dict[tuple[int, Hashable], int] = field(default_factory=dict)

    def add(self, sequence: Sequence[Hashable], positions: Sequence[Any] | None = None) -> list[int]:
        """Returns where each of its tokens lies in the tree. `positions` are by default their indices."""
        path = [-1]
        for position, token in zip(positions or range(len(sequence)), sequence, strict=True):
            node = self._nodes.setdefault((path[-1], token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
                self.parents.append(path[-1])
            path.append(node)
        return path[1:]


def tree_mask(parents: Sequence[int]) -> NDArray[np.bool_]:
    """True where a row's token may see a column's."""
    seen = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            seen[node] |= seen[parent]
    return seen
