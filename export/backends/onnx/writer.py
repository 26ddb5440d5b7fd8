"""The ONNX backend's writer."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from deixis.calib.quant.quantize import largest
from deixis.calib.stats.ranges import HALF_LIMIT
from deixis.export.activations import ActivationModel
from deixis.export.graphs.adapter import build_adapter
from deixis.export.graphs.builder import Graph
from deixis.export.graphs.decoder import build_decoder
from deixis.export.graphs.fused_layers import CpuLayers, CudaLayers
from deixis.export.graphs.layers import Layers
from deixis.export.graphs.vision import build_vision
from deixis.export.graphs.weights import WeightFile
from deixis.export.job import Job, Written
from deixis.export.layer_plan import LayerPlan
from deixis.models.source import Source
from deixis.runtime.bundle.files import ADAPTER, DECODER, EMBEDDINGS, VISION, graph_name
from deixis.runtime.bundle.manifest import Precision

FLAVOURS = (Layers, CpuLayers, CudaLayers)


def plan_layer(name: str, precision: Precision, inputs: int, fits_half: bool) -> LayerPlan:
    """Quantized layers are smoothed, because ONNX Runtime's CPU kernels round the activations too."""
    if precision == "fp16" and fits_half:
        return LayerPlan("fp16", np.float16)
    if precision in ("fp16", "fp32"):
        return LayerPlan("fp32", np.float32)
    integer = precision == "int8" and not name.startswith("decoder.")
    block = None if integer else next((size for size in (32, 16) if inputs % size == 0), None)
    weights = precision if block else "int8"
    return LayerPlan(weights, np.float32, block, smooth=True, integer=integer, packed=block is not None)


def write_onnx(folder: Path, job: Job, activations: ActivationModel) -> Written:
    """Portable graphs, and graphs for CPUs and for CUDA on the same weights."""
    vision_bits = write_encoders(folder, job, FLAVOURS)
    job.progress("Writing the decoder", 0, 1)
    half = all(layer.compute is np.float16 for name, layer in job.plan.items() if name.startswith("decoder."))
    flavours = [each for each in FLAVOURS if not (half and each is CpuLayers)]  # A CPU gains nothing then.
    decoder_bits = write_graphs(folder, job, DECODER, build_decoder, flavours)
    return summary(job, CudaLayers, activations, vision_bits, decoder_bits)


def write_encoders(folder: Path, job: Job, flavours: Sequence[type[Layers]]) -> int:
    """The embedding table, the vision encoder and the adapter. Returns the bits of the encoder's layers."""
    _write_embeddings(job.source, folder, half=not job.exact)
    if (adapter := job.source.keypoint_adapter) is not None:
        graph = Graph(WeightFile(folder / f"{ADAPTER}.data"), CudaLayers.opset)
        build_adapter(graph, adapter, job.source.architecture.shape().row_width())
        graph.save(folder / ADAPTER)
    job.progress("Writing the vision encoder", 0, 1)
    return write_graphs(folder, job, VISION, build_vision, flavours)


def write_graphs(
    folder: Path, job: Job, name: str, build: Callable[[Layers], None], flavours: Sequence[type[Layers]]
) -> int:
    """A graph in each flavour, with one file of weights. Returns the bits stored for its linear layers."""
    weights = WeightFile(folder / f"{name}.data")
    for layers in flavours:
        build(layers(graph := Graph(weights, layers.opset), job))
        graph.save(folder / graph_name(name, layers.saved_as()))
    return weights.stored_bits(job.plan)


def bits_per_weight(job: Job, bits: int, *, decoder: bool) -> float:
    names = (name for name in job.plan if name.startswith("decoder.") == decoder)
    return bits / sum(math.prod(job.source.architecture.matrix(name)) for name in names)


def summary(
    job: Job, on_gpu: type[Layers], activations: ActivationModel, vision_bits: int, decoder_bits: int
) -> Written:
    """What was written, for the manifest. A GPU runs the graphs that were built with `on_gpu`."""
    architecture, plan = job.source.architecture, job.plan
    wide = [block for block in architecture.blocks if on_gpu.attention_type(job, block) is np.float32]
    decoder = [block for block in architecture.blocks if block.startswith("decoder.")]
    half_cache = any(Layers.attention_type(job, block) is np.float16 for block in decoder)
    needs = {"activation_bytes": activations.bytes_for(architecture, job.context, wide)}
    half = any(on_gpu.compute_type(job, name) is np.float16 for name in plan)
    return Written(
        recipe={name: str(layer) for name, layer in plan.items()},
        shape=architecture.shape(job.context, half_cache).model_copy(update=needs),
        bits={
            "vision encoder": bits_per_weight(job, vision_bits, decoder=False),
            "decoder": bits_per_weight(job, decoder_bits, decoder=True),
        },
        widened=[name for name in plan if half and not job.ranges[name].fits_half],
        wide_attention=tuple(block for block in wide if half and block in job.wide_attention),
    )


def _write_embeddings(source: Source, folder: Path, half: bool) -> None:
    table = source.tensor("decoder.embed.weight")
    if source.architecture.prompt.video_end:
        table = np.vstack([table, source.tensor("newline")])
    half = half and largest(table, 0).max() <= HALF_LIMIT
    table = table.astype(np.float16) if half else table
    with (folder / EMBEDDINGS).open("wb") as file:  # np.save would hide the errno of a full disk.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(table))
        file.write(table.data)
