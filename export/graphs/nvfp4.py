"""Linear layers in NVFP4: fp4 weights and inputs, with an fp8 scale for each block of 16.

Only TensorRT can run them. So each graph has a twin that does the same rounding in ordinary operators, on the
same bytes, and that is what the self-check and a CPU run.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from deixis.calib.quant.quantize import FP4_MAX
from deixis.export.graphs.layers import Layers
from deixis.runtime.bundle.files import Flavour

QUANTIZE = "TRT_FP4DynamicQuantize"
NVFP4_BLOCK = 16
_FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


class Nvfp4Layers(Layers):
    opset = 23

    def _round_inputs(self, name: str, value: str) -> str:
        if self.job.plan[name].weights != "nvfp4":
            return super()._round_inputs(name, value)
        return self.graph.cast(self._fp4_inputs(name, value), self.graph.type_of(value))

    def _multiply(self, name: str, value: str) -> str:
        if self.job.plan[name].weights != "nvfp4":
            return super()._multiply(name, value)
        graph, (values, steps) = self.graph, self._stored(name)
        scales = graph.op("DequantizeLinear", steps, graph.stored(f"{name}.unit"))
        matrix = graph.cast(self._fp4_matrix(name, values, scales), graph.type_of(value))
        return graph.op("MatMul", value, graph.transpose(matrix, 1, 0))

    def _fp4_inputs(self, name: str, value: str) -> str:
        graph, unit = self.graph, self._input_scale(name)
        fp8 = int(ir.DataType.FLOAT8E4M3FN)
        values = graph.op(
            QUANTIZE, value, unit, domain="trt", scale_type=fp8, axis=-1, block_size=NVFP4_BLOCK
        )
        scales = graph.op("DequantizeLinear", graph.extra_result(1), unit)
        return graph.op("DequantizeLinear", values, scales, axis=-1, block_size=NVFP4_BLOCK)

    def _fp4_matrix(self, name: str, values: str, scales: str) -> str:
        return self.graph.op("DequantizeLinear", values, scales, axis=-1, block_size=NVFP4_BLOCK)


class SimulatedNvfp4Layers(Nvfp4Layers):
    opset = Layers.opset

    @classmethod
    def saved_as(cls) -> Flavour:
        return "cpu"

    def _fp4_inputs(self, name: str, value: str) -> str:
        graph, unit = self.graph, self._input_scale(name)

        def number(value: float) -> str:
            return graph.constant(value, np.float32)

        blocks = graph.reshape(graph.cast(value, np.float32), -1, NVFP4_BLOCK)
        peaks = graph.op("ReduceMax", graph.op("Abs", blocks), graph.constant([-1]), keepdims=1)
        zero = graph.constant(0, ml_dtypes.float8_e4m3fn)
        stored = graph.op("QuantizeLinear", graph.op("Div", peaks, number(FP4_MAX)), unit, zero)
        scales = graph.op("DequantizeLinear", stored, unit, zero)
        steps = graph.op("Div", blocks, graph.op("Max", scales, number(1e-30)))
        size = graph.op("Abs", steps := graph.op("Clip", steps, number(-FP4_MAX), number(FP4_MAX)))
        coarse = graph.op("Where", graph.op("Less", size, number(4)), number(1), number(2))
        gap = graph.op("Where", graph.op("Less", size, number(2)), number(0.5), coarse)
        rounded = graph.op("Mul", graph.op("Round", graph.op("Div", steps, gap)), gap)
        return graph.reshape_as(graph.op("Mul", rounded, scales), value)

    def _fp4_matrix(self, name: str, values: str, scales: str) -> str:
        """Each byte is looked up as its two values."""
        graph, (outputs, inputs) = self.graph, self.source.shape(f"{name}.weight")
        pairs = graph.constant(np.stack([np.tile(_FP4_VALUES, 16), _FP4_VALUES.repeat(16)], 1), np.float32)
        codes = graph.cast(graph.view(values, np.uint8, (outputs, inputs // 2)), np.int32)
        blocks = graph.reshape(graph.op("Gather", pairs, codes, axis=0), -1, NVFP4_BLOCK)
        return graph.reshape(graph.op("Mul", blocks, graph.reshape(scales, -1, 1)), outputs, inputs)
