"""Linear layers, norms and attention in standard operators, at the precision that the recipe gives them.

Between layers every value is fp32, so norms and the residual stream can't overflow. A layer that
computes in fp16 casts on the way in and out, and TensorRT folds those casts into its kernels.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np
import torch

from deixis.calib.quant.activations import input_scale
from deixis.calib.quant.quantize import tensor_scale
from deixis.calib.quant.smoother import readers
from deixis.export.graphs.builder import Graph
from deixis.export.job import Job
from deixis.export.layer_plan import FloatType
from deixis.models.families.architecture import Gelu
from deixis.models.source import Source
from deixis.runtime.bundle.files import Flavour
from deixis.runtime.bundle.rotation import hadamard, mix_blocks
from deixis.runtime.types import Floats


class Norm(NamedTuple):
    """RMSNorm in the decoder, and LayerNorm elsewhere."""

    name: str
    eps: float
    reader: str | None = None
    """A linear layer that takes the result, if nothing but it and its like do."""

    @property
    def rms(self) -> bool:
        return self.name.startswith("decoder.")


@dataclass(frozen=True)
class Layers:
    """Adds a model's layers to a portable graph. Subclasses put in ONNX Runtime's own operators."""

    flavour: ClassVar[Flavour] = "portable"
    opset: ClassVar[int] = 21

    graph: Graph
    job: Job
    _smoothed: dict[str, str] = field(default_factory=dict)
    """From a value to its smoothed form."""

    @property
    def source(self) -> Source:
        return self.job.source

    @classmethod
    def saved_as(cls) -> Flavour:
        return cls.flavour

    @classmethod
    def compute_type(cls, job: Job, name: str) -> FloatType:
        """What a linear layer multiplies in."""
        return job.plan[name].compute

    @classmethod
    def attention_type(cls, job: Job, block: str) -> FloatType:
        """fp16 lets a GPU fuse the attention. It is also the type of the block's KV cache."""
        inputs = [name for part in ("q", "k", "v", "qkv") if (name := f"{block}.{part}") in job.plan]
        half = all(cls.compute_type(job, name) is np.float16 for name in inputs)
        return np.float16 if half and block not in job.wide_attention else np.float32

    def linear(self, name: str, value: str) -> str:
        return self._with_bias(name, self.graph.cast(self.product(name, value), np.float32))

    def product(self, name: str, value: str) -> str:
        """A linear layer without its bias, in the type that it computes in."""
        plan, graph = self.job.plan[name], self.graph
        kind = self.compute_type(self.job, name)
        if plan.mix > 1:
            value = self._mix(name, graph.cast(value, kind))
        value = graph.cast(self._smooth(name, value), kind)
        if plan.scheme.rounds_inputs:
            value = self._round_inputs(name, value)
        return self._multiply(name, value)

    def bias(self, name: str) -> str:
        """Empty if the layer has none."""
        if not self.source.has(f"{name}.bias"):
            return ""
        return self.graph.weight(
            f"{name}.bias", self.source.tensor(f"{name}.bias") * self.source.layer_scale(name)
        )

    def gelu(self, name: str, value: str, kind: Gelu) -> str:
        """A linear layer and its activation."""
        return self.graph.op(
            "Gelu", self.linear(name, value), approximate="tanh" if kind == "tanh" else "none"
        )

    def silu(self, value: str) -> str:
        return self.graph.op("Mul", value, self.graph.op("Sigmoid", value))

    def enter(self, hidden: str, norm: Norm) -> tuple[str, str]:
        """The start of a residual stream, and its first norm."""
        return hidden, self.norm(norm, hidden)

    def add(self, hidden: str, layer: str, value: str) -> str:
        """The residual stream plus a linear layer of `value`."""
        return self.graph.op("Add", *self.graph.widest(hidden, self.linear(layer, value)))

    def add_rows(self, hidden: str, rows: str, following: Norm) -> str:
        """The residual stream plus rows in fp32. `following` is the next norm that reads it."""
        return self.graph.op("Add", hidden, rows)

    def add_and_norm(self, hidden: str, layer: str, value: str, norm: Norm) -> tuple[str, str]:
        hidden = self.add(hidden, layer, value)
        return hidden, self.norm(norm, hidden)

    def norm(self, norm: Norm, value: str) -> str:
        graph, weights = self.graph, self._norm_weights(norm, self.graph.type_of(value))
        if not norm.rms:
            return self._normed(
                norm, graph.op("LayerNormalization", value, *weights, axis=-1, epsilon=norm.eps)
            )
        return self._normed(norm, self._rms_norm(value, weights[0], norm.eps))

    def attend(self, queries: str, keys: str, values: str, mask: str = "") -> str:
        """From scaled queries and transposed keys. TensorRT fuses this only if it is all in fp16."""
        graph = self.graph
        scores = graph.op("MatMul", queries, keys)
        weights = graph.op("Softmax", graph.op("Add", scores, mask) if mask else scores, axis=-1)
        return graph.op("MatMul", weights, values)

    def _rms_norm(self, value: str, weight: str, eps: float) -> str:
        graph = self.graph
        squares = graph.op("Pow", value, graph.constant(2, np.float32))
        mean = graph.op("ReduceMean", squares, graph.constant([-1]), keepdims=1)
        root = graph.op("Sqrt", graph.op("Add", mean, graph.constant(eps, np.float32)))
        return graph.op("Mul", graph.op("Div", value, root), weight)

    def _folds(self, norm: Norm) -> bool:
        """If all that read a norm are smoothed, its own weights do that, for nothing."""
        return norm.reader is not None and all(self.job.plan[each].smooth for each in readers(norm.reader))

    def _norm_weights(self, norm: Norm, kind: Any) -> list[str]:
        factors = self.job.smoothing(norm.reader) if norm.reader and self._folds(norm) else 1
        names = [f"{norm.name}.{role}" for role in (("weight",) if norm.rms else ("weight", "bias"))]
        return [self.graph.cast(self.graph.weight(n, self.source.tensor(n) / factors), kind) for n in names]

    def _normed(self, norm: Norm, result: str) -> str:
        return self._smoothed.setdefault(result, result) if self._folds(norm) else result

    def _mix(self, name: str, value: str) -> str:
        graph, block, kind = self.graph, self.job.plan[name].mix, self.graph.type_of(value)
        matrix = graph.weight(f"hadamard.{block}.{kind}", hadamard(block).astype(kind))
        mixed = graph.op("MatMul", graph.reshape(value, -1, block), matrix)
        return graph.reshape_as(mixed, value)

    def _smooth(self, name: str, value: str) -> str:
        if not self.job.plan[name].smooth:
            return value
        if value not in self._smoothed:
            factors = self.graph.weight(
                f"{name}.smoothing", 1 / self.job.smoothing(name, self.job.plan[name].mix)
            )
            factors = self.graph.cast(factors, self.graph.type_of(value))
            self._smoothed[value] = self.graph.op("Mul", value, factors)
        return self._smoothed[value]

    def _with_bias(self, name: str, product: str) -> str:
        graph, bias = self.graph, self.bias(name)
        return graph.op("Add", product, graph.cast(bias, graph.type_of(product))) if bias else product

    def _multiply(self, name: str, value: str) -> str:
        graph, plan = self.graph, self.job.plan[name]
        values, scales = self._stored(name)
        matrix = values
        if plan.packed:  # The same bytes, read as unsigned integers whose zero is half-way.
            kind, shape = (
                ml_dtypes.uint4 if plan.weights == "int4" else np.uint8,
                self.source.shape(f"{name}.weight"),
            )
            middle = graph.constant(2 ** (plan.scheme.bits - 1), np.uint8)
            zeros = graph.cast(graph.op("Expand", middle, graph.op("Shape", scales)), kind)
            operands = graph.view(values, kind, shape), graph.cast(scales, plan.compute), zeros
            matrix = graph.op("DequantizeLinear", *operands, axis=1, block_size=plan.block)
            matrix = graph.transpose(matrix, 1, 0)
        elif plan.quantized:
            layout: dict[str, Any] = {"axis": 0, "block_size": plan.block} if plan.block else {"axis": 1}
            matrix = graph.op("DequantizeLinear", values, graph.cast(scales, plan.compute), **layout)
        return graph.op("MatMul", value, graph.cast(matrix, graph.type_of(value)))

    def _stored(self, name: str) -> tuple[str, str]:
        """A layer's matrix and its scales, if it has any. The first graph that needs them writes them."""
        graph, plan, values, scales = self.graph, self.job.plan[name], f"{name}.weight", f"{name}.scales"
        if values not in graph.weights:
            matrix = self.source.tensor(values).T
            if (scale := self.source.layer_scale(name)).size > 1:
                matrix *= scale
            if plan.mix > 1:
                matrix = mix_blocks(matrix.T, plan.mix).T
            if plan.smooth:
                matrix *= self.job.smoothing(name, plan.mix)[:, None]
            for each, array in zip(
                (values, scales, f"{name}.unit"), self._rounded(name, matrix), strict=False
            ):
                graph.weights.add(each, array)
        return graph.stored(values), graph.stored(scales) if plan.quantized else ""

    def _rounded(self, name: str, matrix: Floats) -> tuple[np.ndarray, ...]:
        plan = self.job.plan[name]
        if not plan.quantized:
            dtype = torch.float16 if plan.compute is np.float16 else torch.float32
            return (torch.from_numpy(matrix).to(dtype).contiguous().numpy(),)  # On all cores.
        rounded = self.job.rounded(name, matrix)
        if plan.packed:
            return rounded.packed(plan.scheme.bits)
        if plan.weights == "nvfp4":  # Outputs × inputs, as TensorRT's kernels read it.
            unit = np.array(tensor_scale(rounded.scales.max()), np.float32)
            steps = (rounded.scales.T / unit).astype(ml_dtypes.float8_e4m3fn)
            return rounded.values.T.view(ml_dtypes.float4_e2m1fn), steps, unit
        kind = {"int4": ml_dtypes.int4, "fp8": ml_dtypes.float8_e4m3fn}.get(plan.weights, np.int8)
        return rounded.values.view(kind), rounded.scales if plan.block else rounded.scales[0]

    def _input_scale(self, name: str) -> str:
        scheme = self.job.plan[name].scheme
        return self.graph.constant(
            input_scale(self.job.smoothing.peak(name, scheme), scheme), scheme.scale_type
        )

    def _round_inputs(self, name: str, value: str) -> str:
        graph, scale = self.graph, self._input_scale(name)
        zero = graph.constant(0, ml_dtypes.float8_e4m3fn if self.job.plan[name].scheme.floating else np.int8)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", value, scale, zero), scale, zero)
