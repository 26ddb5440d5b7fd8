"""The orthogonal matrices of a rotated model, as in QuaRot (Ashkboos et al., 2024).

A rotation spreads a few large channels over all of them, so that rounding loses less. It changes no answer.
"""

import math
from functools import cache

import numpy as np
from pydantic import Field, PositiveInt

from deixis.runtime.types import Floats, Settings

LARGEST_BLOCK = 128
LARGEST_SEED = 2**32 - 1


def block_of(size: int) -> int:
    """The largest Hadamard matrix that fits a whole number of times."""
    return math.gcd(size, LARGEST_BLOCK)


@cache
def hadamard(size: int) -> Floats:
    """For a power of two. It is its own transpose and its own inverse."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)


def mix_blocks(rows: Floats, block: int) -> Floats:
    """Multiplies each run of `block` channels by the Hadamard matrix."""
    return (rows.reshape(-1, block) @ hadamard(block)).reshape(rows.shape)


class Rotation(Settings):
    """Of the decoder's residual stream: random signs, Hadamard blocks, and a rotation across the blocks.

    In that form it costs about 150 products for each weight, where a full matrix would cost the whole width.
    """

    seed: int = Field(ge=0, le=LARGEST_SEED)
    width: PositiveInt

    def apply(self, rows: Floats) -> Floats:
        """From the plain model's stream to the rotated one's, along the last axis. That may hold several."""
        signs, across = _factors(self.seed, self.width)
        blocks = mix_blocks(rows.reshape(-1, self.width) * signs, block := block_of(self.width))
        return (across @ blocks.reshape(-1, len(across), block)).reshape(rows.shape)


@cache
def _factors(seed: int, width: int) -> tuple[Floats, Floats]:
    """From NumPy's old generator, which gives the same numbers in every version."""
    rng, count = np.random.RandomState(seed), width // block_of(width)
    across, triangle = np.linalg.qr(rng.normal(size=(count, count)))
    across *= np.sign(triangle.diagonal())  # Libraries differ in these signs.
    return rng.choice(np.array([-1, 1], np.float32), width), across.astype(np.float32)
