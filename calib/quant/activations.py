"""How a graph rounds a layer's input, and the error that this is expected to add."""

import numpy as np
from numpy.typing import NDArray

from deixis.calib.quant.quantize import FP4_MAX, FP8_MAX, QuantizationScheme, storable
from deixis.runtime.types import Floats

_FLOAT_HEADROOM = 4
"""A float keeps its relative precision over a wide range, so headroom costs it next to nothing."""
_FP8_SMALLEST = 2**-9
_FP8_ERROR, _FP4_ERROR = 7e-4, 9e-3
"""The mean squared error of rounding normal values, as a share of their mean square."""


def input_scale(peak: Floats, scheme: QuantizationScheme) -> NDArray[np.floating]:
    """The one fixed scale of a layer whose largest input was `peak`. In NVFP4 it scales the scales."""
    if not scheme.floating:
        return storable(peak / 127, scheme.scale_type)
    return storable(_FLOAT_HEADROOM * peak / FP8_MAX / (FP4_MAX if scheme.nvfp4 else 1), scheme.scale_type)


def input_errors(peak: Floats, squares: Floats, scheme: QuantizationScheme) -> Floats:
    """Each input's mean squared error, from its mean square. At worst it is rounded to zero."""
    step = float(input_scale(peak, scheme)) * (_FP8_SMALLEST if scheme.floating else 1)
    relative = _FP8_ERROR * squares * scheme.floating
    if scheme.nvfp4 and scheme.block:
        relative = _FP4_ERROR * squares.reshape(-1, scheme.block).mean(1).repeat(scheme.block)
    return np.minimum(step**2 / 12 + relative, squares)
