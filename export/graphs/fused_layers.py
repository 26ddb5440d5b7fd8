"""The same layers in ONNX Runtime's own operators, for a CPU and for CUDA, on the portable weights."""

import numpy as np

from deixis.calib.stats.ranges import HALF_LIMIT
from deixis.export.graphs.builder import MICROSOFT
from deixis.export.graphs.layers import Layers, Norm
from deixis.export.job import Job
from deixis.export.layer_plan import FloatType
from deixis.models.families.architecture import Gelu

_INT8_ARITHMETIC = 4


class FusedLayers(Layers):
    """What both providers have. The towers give these layers fused attention too."""

    accuracy_level = 0

    def _multiply(self, name: str, value: str) -> str:
        graph, plan = self.graph, self.job.plan[name]
        if not plan.packed:
            return super()._multiply(name, value)
        (values, scales), (outputs, inputs) = self._stored(name), self.source.shape(f"{name}.weight")
        scales = graph.cast(scales, graph.type_of(value))
        sizes = {"K": inputs, "N": outputs, "bits": plan.scheme.bits, "block_size": plan.block}
        return graph.op(
            "MatMulNBits",
            value,
            values,
            scales,
            domain=MICROSOFT,
            accuracy_level=self.accuracy_level,
            **sizes,
        )


class CpuLayers(FusedLayers):
    """Quantized layers multiply in int8."""

    flavour, accuracy_level = "cpu", _INT8_ARITHMETIC

    @classmethod
    def attention_type(cls, job: Job, block: str) -> FloatType:
        return np.float32

    def linear(self, name: str, value: str) -> str:
        if not self.job.plan[name].integer:
            return super().linear(name, value)
        operands = self._smooth(name, value), *self._stored(name), "", self.bias(name)
        return self.graph.op("DynamicQuantizeMatMul", *operands, domain=MICROSOFT)


class CudaLayers(FusedLayers):
    """Values stay in fp16 from layer to layer. The residual stream does until it outgrows fp16."""

    flavour = "cuda"
    opset = 18  # On CUDA, ONNX Runtime 1.23 has no later Reshape, Transpose or Resize.

    @classmethod
    def compute_type(cls, job: Job, name: str) -> FloatType:
        plan, measured = job.plan[name], job.ranges[name]
        smoothed = measured.inputs / job.smoothing(name) if plan.smooth else measured.inputs
        half = plan.weights != "fp32" and measured.fits_half and smoothed.max() <= HALF_LIMIT
        return np.float16 if half else np.float32

    def linear(self, name: str, value: str) -> str:
        return self._with_bias(name, self.product(name, value))

    def gelu(self, name: str, value: str, kind: Gelu) -> str:
        graph, product, bias = self.graph, self.product(name, value), self.bias(name)
        operator = "FastGelu" if kind == "tanh" else "BiasGelu" if bias else "Gelu"
        biases = [graph.cast(bias, graph.type_of(product))] if bias else []
        return graph.op(operator, product, *biases, domain=MICROSOFT)

    def silu(self, value: str) -> str:
        return self.graph.op("QuickGelu", value, alpha=1.0, domain=MICROSOFT)

    def enter(self, hidden: str, norm: Norm) -> tuple[str, str]:
        return super().enter(self.graph.cast(hidden, self._stream_type(norm)), norm)

    def add(self, hidden: str, layer: str, value: str) -> str:
        """No norm follows, so nothing has measured whether the sum fits fp16."""
        return super().add(self.graph.cast(hidden, np.float32), layer, value)

    def add_rows(self, hidden: str, rows: str, following: Norm) -> str:
        (hidden,) = self.graph.widest(hidden, least=self._stream_type(following))
        return super().add_rows(hidden, self.graph.cast(rows, self.graph.type_of(hidden)), following)

    def add_and_norm(self, hidden: str, layer: str, value: str, norm: Norm) -> tuple[str, str]:
        graph = self.graph
        terms = graph.widest(hidden, self.product(layer, value), least=self._stream_type(norm))
        kind, bias = graph.type_of(terms[0]), self.bias(layer)
        operands = *terms, *self._norm_weights(norm, kind), *([graph.cast(bias, kind)] if bias else [])
        operator = "SkipSimplifiedLayerNormalization" if norm.rms else "SkipLayerNormalization"
        normed = graph.op(operator, *operands, epsilon=norm.eps, domain=MICROSOFT)
        return graph.extra_result(3), self._normed(norm, normed)

    def _rms_norm(self, value: str, weight: str, eps: float) -> str:
        return self.graph.op("SimplifiedLayerNormalization", value, weight, axis=-1, epsilon=eps)

    def _stream_type(self, norm: Norm) -> FloatType:
        read_in = self.compute_type(self.job, norm.reader) if norm.reader else np.float16
        return read_in if self.job.ranges[norm.name].fits_half else np.float32
