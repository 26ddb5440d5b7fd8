"""The TensorRT backend's writer: portable graphs in the forms that 10.3 reads, and engines for RTX GPUs."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from deixis.errors import CheckError
from deixis.export.layer_plan import FloatType, LayerPlan
from deixis.runtime.bundle import Bundle
from deixis.runtime.manifest import EngineOrigin, Precision
from deixis.runtime.tensorrt.builder import build_engine
from deixis.runtime.tensorrt.engines import engine_name, job_for, origin_of
from deixis.runtime.tensorrt.library import Library
from deixis.runtime.types import Progress

_INT4_BLOCK = 64
# Those that deixis writes, each listed as supported since 10.0 in onnx-tensorrt's docs/operators.md.
_OPERATORS = {
    *("Add", "Div", "Mul", "Neg", "Pow", "Sqrt", "ReduceMean", "LayerNormalization", "Softmax"),
    *("Clip", "Gelu", "PRelu", "Sigmoid", "Conv", "Gemm", "MatMul", "GlobalAveragePool", "MaxPool"),
    *("AveragePool", "Shape", "Sub"),
    *("Cast", "Concat", "Gather", "Identity", "Pad", "Reshape", "Resize", "Slice", "Transpose"),
    *("DequantizeLinear", "QuantizeLinear"),
}


def plan_layer(name: str, precision: Precision, inputs: int, fits_half: bool) -> LayerPlan:
    """int8 and int4 weights are widened for fp16 arithmetic. TensorRT 10.3 has blocks for int4 only."""
    compute: FloatType = np.float16 if fits_half and precision != "fp32" else np.float32
    if precision in ("fp32", "fp16"):
        return LayerPlan("fp16" if compute is np.float16 else "fp32", compute)
    if precision == "int4" and inputs % _INT4_BLOCK == 0:
        return LayerPlan("int4", compute, block=_INT4_BLOCK)
    return LayerPlan("int8" if precision == "int4" else precision, compute, smooth=precision == "w8a8")


def check_graph(path: Path) -> None:
    """Raises unless the graph keeps to TensorRT 10.3's operators and its rules for quantized tensors."""
    graph = onnx.load(path, load_external_data=False).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        fault = None
        if node.domain or node.op_type not in _OPERATORS:
            fault = "is not on its list of operators"
        elif node.op_type.endswith("uantizeLinear"):
            stored = tensors.get(node.input[0])
            blocked = any(each.name == "block_size" for each in node.attribute)
            if any(numpy_helper.to_array(tensors[zero]).astype(float).any() for zero in node.input[2:]):
                fault = "has a zero point"
            elif blocked and (stored is None or stored.data_type != TensorProto.INT4):
                fault = "has blocks, and is not signed int4"
        if fault:
            raise CheckError(
                f"TensorRT 10.3 can't read {path.name}: {node.name} {fault}. Nothing was written."
            )


def write_engines(bundle: Bundle, library: Library, sm: int, progress: Progress) -> dict[str, EngineOrigin]:
    graphs = [name for name in bundle.manifest.files if name.endswith(".onnx")]
    origins: dict[str, EngineOrigin] = {}
    for graph in graphs:
        progress(f"Compiling {engine_name(graph)}", len(origins), len(graphs))
        job = job_for(bundle, graph, library, sm)
        build_engine(job, bundle.folder / engine_name(graph))
        origins[engine_name(graph)] = origin_of(bundle, graph, job, library, "")
    return origins
