"""Linear layers, norms and attention, at the precision that the recipe gives them.

Between layers every value is fp32, so norms and the residual stream can't overflow. A layer that
computes in fp16 casts on the way in and out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from deixis.calib.quantize import fp8_scale, largest, quantize, smoothing
from deixis.calib.ranges import Range
from deixis.export.graphs.builder import Graph
from deixis.models.source import Source
from deixis.runtime.manifest import Precision
from deixis.runtime.types import Floats

FloatType = type[np.float32] | type[np.float16]
MICROSOFT = "com.microsoft"
_FP8_HEADROOM = 4


@dataclass(frozen=True)
class LayerPlan:
    """How one linear layer is stored and run."""

    weights: Precision
    compute: FloatType
    block: int | None = None
    """The inputs that share a scale. With none, each output has one scale."""
    smooth: bool = False
    integer: bool = False
    """Laid out for ONNX Runtime's int8 arithmetic on a CPU."""

    @property
    def bits(self) -> float:
        """For each weight, with its share of a block's scale."""
        scale = 8 * np.dtype(self.compute).itemsize / self.block if self.block else 0
        return int(self.weights.lstrip("fpint")) + scale

    def __str__(self) -> str:
        quantized = self.weights not in ("fp32", "fp16")
        extras = [
            ("fp8 activations", self.weights == "fp8"),
            ("fp16 activations", self.weights in ("int8", "int4") and self.compute is np.float16),
            (f"blocks of {self.block}" if self.block else "per channel", quantized),
            ("smoothed", self.smooth),
        ]
        return ", ".join([self.weights, *(text for text, holds in extras if holds)])


@dataclass(frozen=True)
class Layers:
    """Adds a model's layers to a graph. `tuned` allows ONNX Runtime's own CPU operators."""

    graph: Graph
    source: Source
    plan: Mapping[str, LayerPlan]
    ranges: Mapping[str, Range]
    tuned: bool = False

    def parameter(self, name: str) -> str:
        return self.graph.weight(name, self.source.tensor(name))

    def linear(self, name: str, value: str, biased: bool = True) -> str:
        graph, plan = self.graph, self.plan[name]
        matrix = self.source.tensor(f"{name}.weight").T
        bias = self.parameter(f"{name}.bias") if biased and self.source.has(f"{name}.bias") else ""
        if plan.smooth:
            factors = smoothing(matrix, self.ranges[name].inputs)
            matrix *= factors[:, None]
            value = graph.op("Mul", value, graph.weight(f"{name}.smoothing", 1 / factors))
        if plan.integer and self.tuned:
            operands = (value, *self._quantized(name, matrix), "", bias)
            return graph.op("DynamicQuantizeMatMul", *operands, domain=MICROSOFT)
        value = graph.cast(value, np.float32, plan.compute)
        if plan.weights == "fp8":
            value = self._round_to_fp8(name, value)
        product = graph.op("MatMul", value, self._matrix(name, matrix))
        product = graph.cast(product, plan.compute, np.float32)
        return graph.op("Add", product, bias) if bias else product

    def layer_norm(self, name: str, value: str, eps: float) -> str:
        weight, bias = self.parameter(f"{name}.weight"), self.parameter(f"{name}.bias")
        return self.graph.op("LayerNormalization", value, weight, bias, axis=-1, epsilon=eps)

    def rms_norm(self, name: str, value: str, eps: float) -> str:
        graph = self.graph
        squares = graph.op("Pow", value, graph.constant(2, np.float32))
        mean = graph.op("ReduceMean", squares, graph.constant([-1]), keepdims=1)
        root = graph.op("Sqrt", graph.op("Add", mean, graph.constant(eps, np.float32)))
        return graph.op("Mul", graph.op("Div", value, root), self.parameter(f"{name}.weight"))

    def attend(self, queries: str, keys: str, values: str, value_type: FloatType, mask: str = "") -> str:
        """Scaled fp32 queries and transposed fp32 keys: their product is where fp16 overflows first."""
        graph = self.graph
        scores = graph.op("MatMul", queries, keys)
        weights = graph.op("Softmax", graph.op("Add", scores, mask) if mask else scores, axis=-1)
        mixed = graph.op("MatMul", graph.cast(weights, np.float32, value_type), values)
        return graph.cast(mixed, value_type, np.float32)

    def _matrix(self, name: str, matrix: Floats) -> str:
        graph, plan = self.graph, self.plan[name]
        if plan.weights in ("fp32", "fp16"):
            return graph.weight(f"{name}.weight", matrix.astype(plan.compute))
        layout: dict[str, Any] = {"axis": 0, "block_size": plan.block} if plan.block else {"axis": 1}
        return graph.op("DequantizeLinear", *self._quantized(name, matrix), **layout)

    def _quantized(self, name: str, matrix: Floats) -> tuple[str, str]:
        """The values and their scales."""
        plan = self.plan[name]
        if plan.weights == "fp8":
            scales = fp8_scale(largest(matrix, 0), plan.compute)
            matrix /= scales.astype(np.float32)
            values = matrix.astype(ml_dtypes.float8_e4m3fn)
        else:
            # Seven bits for a CPU: without VNNI, x86 sums pairs of products in 16 bits, and eight saturate.
            bits = 4 if plan.weights == "int4" else 7 if plan.integer else 8
            rounded = quantize(matrix, bits, plan.block or len(matrix), plan.compute)
            values = rounded.values.view(ml_dtypes.int4 if bits == 4 else np.int8)
            scales = rounded.scales if plan.block else rounded.scales[0]
        return self.graph.weight(f"{name}.weight", values), self.graph.weight(f"{name}.scales", scales)

    def _round_to_fp8(self, name: str, value: str) -> str:
        """fp8 keeps its relative precision over a wide range, so headroom costs next to nothing."""
        graph, compute = self.graph, self.plan[name].compute
        scale = graph.constant(fp8_scale(_FP8_HEADROOM * self.ranges[name].inputs.max(), compute), compute)
        zero = graph.constant(0, ml_dtypes.float8_e4m3fn)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", value, scale, zero), scale, zero)
