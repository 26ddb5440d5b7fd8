"""Signed, symmetric weight quantizers. Matrices here are inputs × outputs."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from deixis.runtime.types import Floats

FP8_MAX, FP4_MAX = 448, 6
_SLICE = 64
"""Outputs rounded at a time, so that a matrix of gigabytes needs no working copies."""


@dataclass(frozen=True)
class QuantizationScheme:
    """How a matrix is stored: as integers of `bits`, or if it is `floating`, as fp8 or NVFP4."""

    bits: int
    block: int | None = None
    """The inputs that share a scale. With none, each output has one scale."""
    scale_type: type[np.float32] | type[np.float16] = np.float16
    smooth: bool = False
    floating: bool = False
    mix: int = 1
    """The size of the Hadamard matrix that its inputs go through, before they are smoothed."""
    rounds_inputs: bool = False

    @property
    def nvfp4(self) -> bool:
        return self.floating and self.bits == 4

    def __str__(self) -> str:
        parts = (self.bits, self.block, self.scale_type.__name__, self.smooth, self.mix, self.rounds_inputs)
        return "-".join(map(str, ("fp" if self.floating else "int", *parts)))


@dataclass(frozen=True, eq=False)
class Quantized:
    """Each scale covers one block of the inputs of one output. A float is held as its bits."""

    values: NDArray[np.int8]
    scales: NDArray[np.floating]

    def packed(self, bits: int) -> tuple[NDArray[np.uint8], NDArray[np.floating]]:
        """As MatMulNBits reads them: outputs × blocks × bytes, and unsigned, with zero half-way."""
        values = np.ascontiguousarray(self.values.T).view(np.uint8) + np.uint8(2 ** (bits - 1))
        packed = ir.Tensor(values, ir.DataType.UINT4 if bits == 4 else ir.DataType.UINT8).tobytes()
        return np.frombuffer(packed, np.uint8).reshape(len(values), len(self.scales), -1), self.scales.T


def round_to_nearest(matrix: Floats, scheme: QuantizationScheme) -> Quantized:
    """It may overwrite `matrix`."""
    if not scheme.floating:
        return quantize(matrix, scheme.bits, scheme.block or len(matrix), scheme.scale_type)
    if scheme.nvfp4 and scheme.block:
        blocks = matrix.reshape(-1, scheme.block, matrix.shape[1])
        scales = fp8_steps(largest(blocks, 1) / FP4_MAX, tensor_scale(largest(matrix, 0).max() / FP4_MAX))
        return Quantized(as_bits(blocks / scales[:, None], scheme).reshape(matrix.shape), scales)
    scales = storable(largest(matrix, 0)[None] / FP8_MAX, scheme.scale_type)
    matrix /= scales.astype(np.float32)
    return Quantized(as_bits(matrix, scheme), scales)


def as_bits(steps: Floats, scheme: QuantizationScheme) -> NDArray[np.int8]:
    """Values in units of their scales, as `Quantized` holds them."""
    floats = ml_dtypes.float4_e2m1fn if scheme.nvfp4 else ml_dtypes.float8_e4m3fn
    return steps.astype(floats if scheme.floating else np.int8).view(np.int8)


def tensor_scale(largest_scale: float | np.floating) -> float:
    """NVFP4 stores its blocks' scales in fp8, in units of this. As a power of two, it rounds none again."""
    return 2.0 ** math.ceil(math.log2(max(float(largest_scale), 1e-20) / FP8_MAX))


def fp8_steps(scales: NDArray[np.floating], unit: float) -> Floats:
    """The nearest positive scales that fp8 can hold in that unit."""
    steps = np.maximum(scales / unit, ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).smallest_subnormal.item())
    return steps.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * unit


def quantize(matrix: Floats, bits: int, block: int, scale_type: DTypeLike = np.float32) -> Quantized:
    """Rounds to nearest, against the scale as it will be stored. Scales are positive, as TensorRT needs."""
    high, (inputs, outputs) = 2 ** (bits - 1) - 1, matrix.shape
    values, scales = np.empty(matrix.shape, np.int8), np.empty((inputs // block, outputs), scale_type)
    for start in range(0, outputs, _SLICE):
        columns = np.s_[:, start : start + _SLICE]
        blocks = np.ascontiguousarray(matrix[columns]).reshape(inputs // block, block, -1)
        scales[columns] = storable(np.maximum(blocks.max(1) / high, blocks.min(1) / -(high + 1)), scale_type)
        steps = blocks / scales[columns][:, None].astype(np.float32)
        values[columns] = np.rint(steps, out=steps).clip(-high - 1, high, out=steps).reshape(inputs, -1)
    return Quantized(values, scales)


def largest(matrix: Floats, axis: int) -> Floats:
    """The largest magnitudes, without a copy of the matrix."""
    return np.maximum(matrix.max(axis), -matrix.min(axis))


def smoothing(matrix: Floats, input_range: Floats) -> Floats:
    """SmoothQuant at α = 0.5: divide the inputs by this, and multiply the matrix's rows by it.

    The product stays the same, and a few loud input channels no longer set the rounding step of all.
    """
    weight_range = largest(matrix, 1)
    inputs, weights = (
        np.maximum(r, max(float(np.median(r)) / 10, 1e-6)) for r in (input_range, weight_range)
    )
    factors = np.sqrt(inputs / weights)
    return (factors / np.median(factors)).astype(np.float32)


def storable(exact: NDArray[np.floating], scale_type: DTypeLike) -> NDArray[np.floating]:
    """Rounded up, so that nothing is clipped."""
    scales = np.maximum(exact, np.finfo(np.float16).smallest_subnormal).astype(scale_type)
    return np.where(scales < exact, np.nextafter(scales, np.inf, dtype=scale_type), scales)
