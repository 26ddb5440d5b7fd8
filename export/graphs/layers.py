"""Linear layers, norms and attention, at the precision that the recipe gives them.

Between layers every value is fp32, so norms and the residual stream can't overflow. A layer that
computes in fp16 casts on the way in and out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from deixis.calib.quantize import fp8_scale, int8_scale
from deixis.calib.smoother import readers
from deixis.export.graphs.builder import Graph
from deixis.export.job import Job
from deixis.export.layer_plan import FloatType, LayerPlan
from deixis.models.source import Source
from deixis.runtime.types import Floats

MICROSOFT = "com.microsoft"
_FP8_HEADROOM = 4


@dataclass(frozen=True)
class Layers:
    """Adds a model's layers to a graph. `tuned` allows ONNX Runtime's own CPU operators."""

    graph: Graph
    job: Job
    tuned: bool = False
    _smoothed: dict[str, str] = field(default_factory=dict)
    """From a value to its smoothed form."""

    @property
    def source(self) -> Source:
        return self.job.source

    @property
    def plan(self) -> Mapping[str, LayerPlan]:
        return self.job.plan

    def parameter(self, name: str) -> str:
        return self.graph.weight(name, self.source.tensor(name))

    def linear(self, name: str, value: str, biased: bool = True) -> str:
        graph, plan = self.graph, self.plan[name]
        matrix = self.source.tensor(f"{name}.weight").T
        bias = self.parameter(f"{name}.bias") if biased and self.source.has(f"{name}.bias") else ""
        peaks = self.job.ranges[name].inputs
        if plan.smooth:
            factors = self.job.smoothing(name)
            matrix *= factors[:, None]
            peaks = peaks / factors
            if value not in self._smoothed:
                self._smoothed[value] = graph.op("Mul", value, graph.weight(f"{name}.smoothing", 1 / factors))
            value = self._smoothed[value]
        if plan.integer and self.tuned:
            operands = (value, *self._quantized(name, matrix), "", bias)
            return graph.op("DynamicQuantizeMatMul", *operands, domain=MICROSOFT)
        value = graph.cast(value, np.float32, plan.compute)
        if plan.weights in ("fp8", "w8a8"):
            value = self._round_inputs(plan, value, peaks.max())
        product = graph.op("MatMul", value, self._matrix(name, matrix))
        product = graph.cast(product, plan.compute, np.float32)
        return graph.op("Add", product, bias) if bias else product

    def layer_norm(self, name: str, value: str, eps: float, reader: str | None = None) -> str:
        """`reader` is a linear layer that takes the result, if nothing but it and its like do."""

        def norm(weight: str, bias: str) -> str:
            return self.graph.op("LayerNormalization", value, weight, bias, axis=-1, epsilon=eps)

        return self._folded(norm, [f"{name}.weight", f"{name}.bias"], reader)

    def rms_norm(self, name: str, value: str, eps: float, reader: str) -> str:
        graph = self.graph
        squares = graph.op("Pow", value, graph.constant(2, np.float32))
        mean = graph.op("ReduceMean", squares, graph.constant([-1]), keepdims=1)
        root = graph.op("Sqrt", graph.op("Add", mean, graph.constant(eps, np.float32)))
        return self._folded(
            partial(graph.op, "Mul", graph.op("Div", value, root)), [f"{name}.weight"], reader
        )

    def _folded(self, norm: Callable[..., str], tensors: list[str], reader: str | None) -> str:
        """If all that read a norm are smoothed, its own weights do that, for nothing."""
        if reader is None or not all(self.plan[each].smooth for each in readers(reader)):
            return norm(*map(self.parameter, tensors))
        factors = self.job.smoothing(reader)
        result = norm(*(self.graph.weight(each, self.source.tensor(each) / factors) for each in tensors))
        return self._smoothed.setdefault(result, result)

    def attend(self, queries: str, keys: str, values: str, value_type: FloatType, mask: str = "") -> str:
        """Scaled fp32 queries and transposed fp32 keys: their product is where fp16 overflows first."""
        graph = self.graph
        scores = graph.op("MatMul", queries, keys)
        weights = graph.op("Softmax", graph.op("Add", scores, mask) if mask else scores, axis=-1)
        mixed = graph.op("MatMul", graph.cast(weights, np.float32, value_type), values)
        return graph.cast(mixed, value_type, np.float32)

    def _matrix(self, name: str, matrix: Floats) -> str:
        graph, plan = self.graph, self.plan[name]
        if not plan.quantized:
            return graph.weight(f"{name}.weight", matrix.astype(plan.compute))
        layout: dict[str, Any] = {"axis": 0, "block_size": plan.block} if plan.block else {"axis": 1}
        return graph.op("DequantizeLinear", *self._quantized(name, matrix), **layout)

    def _quantized(self, name: str, matrix: Floats) -> tuple[str, str]:
        """The values and their scales."""
        graph, plan, rounded = self.graph, self.plan[name], self.job.rounded(name, matrix)
        kind = {"int4": ml_dtypes.int4, "fp8": ml_dtypes.float8_e4m3fn}.get(plan.weights, np.int8)
        values = graph.weight(f"{name}.weight", rounded.values.view(kind))
        scales = graph.weight(f"{name}.scales", rounded.scales if plan.block else rounded.scales[0])
        return values, graph.cast(scales, rounded.scales.dtype, plan.compute)

    def _round_inputs(self, plan: LayerPlan, value: str, peak: Floats) -> str:
        """fp8 keeps its relative precision over a wide range, so headroom costs it next to nothing."""
        graph, fp8 = self.graph, plan.weights == "fp8"
        step = fp8_scale(_FP8_HEADROOM * peak, plan.compute) if fp8 else int8_scale(peak, plan.compute)
        scale = graph.constant(step, plan.compute)
        zero = graph.constant(0, ml_dtypes.float8_e4m3fn if fp8 else np.int8)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", value, scale, zero), scale, zero)
