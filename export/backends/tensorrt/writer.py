"""The TensorRT backend's writer: portable graphs in the forms that 10.3 reads, and engines for RTX GPUs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from deixis.calib.quant.mixing import mixing_block
from deixis.devices.memory import engine_bytes, split_layers
from deixis.devices.profile import Device
from deixis.errors import CheckError, InputError
from deixis.export.activations import ActivationModel
from deixis.export.backends.onnx.writer import summary, write_encoders, write_graphs
from deixis.export.graphs.decoder import build_decoder_part, build_head
from deixis.export.graphs.layers import Layers
from deixis.export.graphs.nvfp4 import NVFP4_BLOCK, QUANTIZE, Nvfp4Layers, SimulatedNvfp4Layers
from deixis.export.job import Job, Written
from deixis.export.layer_plan import FloatType, LayerPlan
from deixis.models.families.architecture import Network
from deixis.runtime.backends.tensorrt.builder import build_engine
from deixis.runtime.backends.tensorrt.engines import engine_name, job_for, origin_of
from deixis.runtime.backends.tensorrt.library import Library
from deixis.runtime.bundle.files import HEAD, Bundle, part_name
from deixis.runtime.bundle.manifest import EngineOrigin, Precision
from deixis.runtime.types import Progress

_INT4_BLOCK = 64
_WIDENED_INT8 = (
    "The TensorRT of {device} is expected to widen int8 weights to 16 bits, so the layers in int8 save "
    "memory only on disk. The plan counts them so."
)
# Those that a bundle may hold, each listed as supported since 10.0 in onnx-tensorrt's docs/operators.md.
_OPERATORS = {
    *("Add", "Div", "Mul", "Neg", "Pow", "Sqrt", "ReduceMean", "LayerNormalization", "Softmax"),
    *("Clip", "Gelu", "PRelu", "Sigmoid", "Conv", "Gemm", "MatMul", "GlobalAveragePool", "MaxPool"),
    *("AveragePool", "Shape", "Sub", "Erf", "Tanh", "Less", "LessOrEqual", "Where"),
    *("Cast", "Concat", "Gather", "Identity", "Pad", "Reshape", "Resize", "Slice", "Transpose"),
    *("DequantizeLinear", "QuantizeLinear", "ConvTranspose", "Relu"),
    *(
        "Constant",
        "ConstantOfShape",
        "Expand",
        "Range",
        "Split",
        "Squeeze",
        "Unsqueeze",
    ),  # In WiLoR's detector.
}


def plan_layer(network: Network, name: str, precision: Precision, inputs: int, fits_half: bool) -> LayerPlan:
    """int8 and int4 weights are widened for fp16 arithmetic. TensorRT 10.3 has blocks for int4 only."""
    compute: FloatType = np.float16 if fits_half and precision != "fp32" else np.float32
    if precision in ("fp32", "fp16"):
        return LayerPlan("fp16" if compute is np.float16 else "fp32", compute)
    if precision == "int4" and inputs % _INT4_BLOCK == 0:
        return LayerPlan("int4", compute, block=_INT4_BLOCK)
    if precision == "nvfp4" and (not name.startswith("decoder.") or name == "decoder.head"):
        raise InputError(f"nvfp4 is for the decoder's blocks. Give {name} another precision in the recipe.")
    if precision == "nvfp4" and inputs % (2 * NVFP4_BLOCK) == 0:
        return LayerPlan("nvfp4", compute, block=NVFP4_BLOCK)
    if precision == "w8a8":
        return LayerPlan("w8a8", compute, smooth=True, mix=mixing_block(name, *network.matrix(name)))
    return LayerPlan("fp8" if precision == "fp8" else "int8", compute)


def write_trt(folder: Path, job: Job, device: Device, activations: ActivationModel) -> Written:
    """The head has a graph of its own, and a large decoder has several, so that each build is small."""
    architecture = job.source.architecture
    fp4 = any(layer.weights == "nvfp4" for layer in job.plan.values())
    vision_bits = write_encoders(folder, job, [Layers])
    bits = {name: loaded_bits(layer, device) for name, layer in job.plan.items()}
    parts, decoder_bits = decoder_parts(architecture, bits, device), 0
    for number, layers in enumerate(parts):
        job.progress("Writing the decoder", number, len(parts))
        build = partial(build_decoder_part, numbers=layers)
        decoder_bits += write_graphs(
            folder, job, part_name(number), build, [Nvfp4Layers, SimulatedNvfp4Layers] if fp4 else [Layers]
        )
    decoder_bits += write_graphs(folder, job, HEAD, build_head, [Layers])
    written = summary(job, Layers, activations, vision_bits, decoder_bits)
    chunk, batch = written.shape.batching(device.memory_gb)  # An engine's largest shapes are fixed.
    shape = written.shape.model_copy(update={"chunk": chunk, "batch": batch, "activation_bytes": None})
    widens = any(bits[name] > layer.bits for name, layer in job.plan.items())
    notes = (_WIDENED_INT8.format(device=device.name),) if widens else ()
    return replace(written, shape=shape, decoder_parts=tuple(map(len, parts)), notes=notes)


def loaded_bits(layer: LayerPlan, device: Device) -> float:
    """For each weight in an engine. Only TensorRT for RTX keeps int8 weights that fp16 arithmetic reads."""
    widened = layer.weights == "int8" and not device.compiles_ahead
    return np.finfo(layer.compute).bits if widened else layer.bits


def decoder_parts(network: Network, bits: Mapping[str, float], device: Device) -> list[range]:
    """The layers of each of the decoder's engines, from each linear layer's bits a weight."""
    sizes = [0.0] * network.decoder.layers
    for name, each in bits.items():
        tower, number, *_ = *name.split("."), ""
        if tower == "decoder" and number.isdigit():
            sizes[int(number)] += math.prod(network.matrix(name)) * each / 8
    return split_layers(sizes, engine_bytes(device))


def check_graph(path: Path) -> None:
    """Raises unless the graph keeps to TensorRT 10.3's operators and its rules for quantized tensors.

    NVFP4 is the exception, since no GPU that has it runs so old a TensorRT.
    """
    graph = ir.load(path).graph
    fp4 = any(node.op_type == QUANTIZE for node in graph)
    for node in graph:
        fault = None
        if fp4 and node.op_type in (QUANTIZE, "DequantizeLinear"):
            continue
        if node.domain or node.op_type not in _OPERATORS:
            fault = "is not on its list of operators"
        elif node.op_type.endswith("uantizeLinear"):
            stored, _, *zeros = (each.const_value if each else None for each in node.inputs)
            if any(zero is None or zero.numpy().astype(float).any() for zero in zeros):
                fault = "has a zero point"
            elif "block_size" in node.attributes and (stored is None or stored.dtype != ir.DataType.INT4):
                fault = "has blocks, and is not signed int4"
        if fault:
            raise CheckError(
                f"TensorRT 10.3 can't read {path.name}: {node.name} {fault}. Nothing was written."
            )


def engine_graphs(bundle: Bundle) -> list[str]:
    """All but those that simulate NVFP4 on a CPU."""
    return [
        name for name in bundle.manifest.files if name.endswith(".onnx") and not name.endswith(".cpu.onnx")
    ]


def write_engines(bundle: Bundle, library: Library, sm: int, progress: Progress) -> dict[str, EngineOrigin]:
    graphs = engine_graphs(bundle)
    origins: dict[str, EngineOrigin] = {}
    for graph in graphs:
        progress(f"Compiling {engine_name(graph)}", len(origins), len(graphs))
        job = job_for(bundle, graph, library, sm)
        build_engine(job, bundle.folder / engine_name(graph))
        origins[engine_name(graph)] = origin_of(bundle, graph, job, library, "")
    return origins
