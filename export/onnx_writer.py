"""The ONNX backend's writer."""

from pathlib import Path

import numpy as np

from deixis.calib.quantize import largest
from deixis.calib.ranges import HALF_LIMIT
from deixis.export.graphs.adapter import build_adapter
from deixis.export.graphs.builder import Graph, WeightFile
from deixis.export.graphs.decoder import build_decoder, can_fuse
from deixis.export.graphs.layers import Layers
from deixis.export.graphs.vision import build_vision
from deixis.export.job import Job, Written
from deixis.export.layer_plan import LayerPlan
from deixis.models.source import Source
from deixis.runtime.bundle import ADAPTER, DECODER, DECODER_CPU, EMBEDDINGS, VISION, VISION_CPU
from deixis.runtime.manifest import Precision


def plan_layer(name: str, precision: Precision, inputs: int, fits_half: bool) -> LayerPlan:
    """Quantized layers are smoothed, because ONNX Runtime's CPU kernels round the activations too."""
    if precision == "fp16" and fits_half:
        return LayerPlan("fp16", np.float16)
    if precision in ("fp16", "fp32"):
        return LayerPlan("fp32", np.float32)
    integer = precision == "int8" and not name.startswith("decoder.")
    block = None if integer else next((size for size in (32, 16) if inputs % size == 0), None)
    return LayerPlan(precision, np.float32, block, smooth=True, integer=integer)


def write_graphs(folder: Path, job: Job, *, tuned: bool = True) -> Written:
    """The portable graphs and, if `tuned`, graphs for CPUs that share the portable ones' weights."""
    source, plan, architecture = job.source, job.plan, job.source.architecture
    cached = [plan[f"decoder.{n}.{part}"] for n in range(architecture.decoder.layers) for part in "kv"]
    shape = architecture.shape(job.context, half_cache=all(layer.compute is np.float16 for layer in cached))
    _write_embeddings(source, folder, half=not job.exact)
    job.progress("Writing the vision encoder", 0, 1)
    bits = {"vision encoder": write_vision(folder, job, tuned)}
    if source.keypoint_adapter is not None:
        graph = Graph(WeightFile(folder / f"{ADAPTER}.data"))
        build_adapter(graph, source.keypoint_adapter)
        graph.save(folder / ADAPTER)
    job.progress("Writing the decoder", 0, 1)
    weights = WeightFile(folder / f"{DECODER}.data")
    for name in (DECODER, DECODER_CPU) if tuned and can_fuse(shape) else (DECODER,):
        graph = Graph(weights)
        build_decoder(Layers(graph, job, tuned=name == DECODER_CPU), shape)
        graph.save(folder / name)
    half = any(layer.compute is np.float16 for layer in plan.values())
    return Written(
        recipe={name: str(layer) for name, layer in plan.items()},
        shape=shape,
        bits=bits | {"decoder": weights.bits_per_weight(plan)},
        widened=[name for name in plan if half and not job.ranges[name].fits_half],
    )


def write_vision(folder: Path, job: Job, tuned: bool) -> float:
    """Returns the bits a weight."""
    weights = WeightFile(folder / f"{VISION}.data")
    for name in (VISION, VISION_CPU) if tuned else (VISION,):
        graph = Graph(weights)
        build_vision(Layers(graph, job, tuned=name == VISION_CPU))
        graph.save(folder / name)
    return weights.bits_per_weight(job.plan)


def _write_embeddings(source: Source, folder: Path, half: bool) -> None:
    table = source.tensor("decoder.embed.weight")
    if source.architecture.prompt.video_end:
        table = np.vstack([table, source.tensor("newline")])
    half = half and largest(table, 0).max() <= HALF_LIMIT
    table = table.astype(np.float16) if half else table
    with (folder / EMBEDDINGS).open("wb") as file:  # np.save would hide the errno of a full disk.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(table))
        file.write(table.data)
