"""The Hadamard matrix that a graph puts before an MLP's last layer, so that its input can be rounded.

A few of that input's channels are so large that one fixed scale would lose the rest. No rotation of the
weights alone can reach it, because it comes out of the activation function.
"""

import math

import torch
from torch import Tensor

from deixis.runtime.bundle.rotation import LARGEST_BLOCK, hadamard

_SMALLEST_BLOCK = 16
_COST = 1 / 16
"""The most that it may add to the layer's own arithmetic."""


def mixing_block(name: str, outputs: int, inputs: int) -> int:
    """The size of the matrix for a layer. It is 1 where there is none."""
    if not name.endswith((".down", ".fc2")):
        return 1
    affordable = 2 ** int(math.log2(max(_COST * outputs, _SMALLEST_BLOCK)))
    return math.gcd(inputs, affordable, LARGEST_BLOCK)


def mixed(rows: Tensor, block: int) -> Tensor:
    """Each run of `block` channels times the matrix, on the tensor's own device."""
    if block == 1:
        return rows
    return (rows.reshape(-1, block) @ torch.from_numpy(hadamard(block)).to(rows.device)).view(rows.shape)
