"""The three parts of a GGUF bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deixis.calib.ranges import Range
from deixis.export import onnx_writer
from deixis.export.gguf.encoders import PROJECTORS, vision_names, write_adapter, write_mmproj
from deixis.export.gguf.llm import llm_names, write_llm
from deixis.export.gguf.types import limits_for, type_name
from deixis.export.written import Written
from deixis.models.source import Source
from deixis.runtime.bundle import EMBEDDINGS, GGUF_ADAPTER, LLM, MMPROJ
from deixis.runtime.llama.library import extra
from deixis.runtime.manifest import Precision, TablePlace
from deixis.runtime.types import Progress

CHUNK = 512


def onnx_vision_precision(precision: str) -> Precision:
    return "fp32" if precision == "fp32" else "fp16" if precision in ("fp16", "BF16") else "int8"


def write_gguf(
    folder: Path,
    source: Source,
    precision: str,
    ranges: Mapping[str, Range],
    context: int,
    progress: Progress,
) -> Written:
    """An mmproj is never quantized: that costs accuracy, and gains no speed."""
    architecture, kind, reader = source.architecture, type_name(precision), extra("gguf").GGUFReader
    half = {name for name in ranges if ranges[name].fits_half} | {"decoder.embed"} if kind != "F32" else set()
    progress("Writing the vision encoder", 0, 1)
    if architecture.family in PROJECTORS:
        write_mmproj(folder / MMPROJ, source, half)
        recipe, bits = _stored(reader(folder / MMPROJ), vision_names(source), ranges)
        notes = []
    else:
        plan = {
            name: onnx_writer.plan_layer(name, onnx_vision_precision(precision), len(r.inputs), r.fits_half)
            for name, r in ranges.items()
            if not name.startswith("decoder.")
        }
        bits = onnx_writer.write_vision(folder, source, plan, ranges, tuned=True)
        recipe = {name: str(layer) for name, layer in plan.items()}
        notes = [f"llama.cpp has no projector for {architecture.family}, so its vision encoder stays ONNX."]
    if source.keypoint_adapter is not None:
        write_adapter(folder / GGUF_ADAPTER, source.keypoint_adapter)
    more = [source.tensor("newline") for _ in architecture.prompt.video_end]
    np.save(folder / EMBEDDINGS, np.array(more, np.float32).reshape(-1, architecture.decoder.width))

    progress("Writing the decoder", 0, 1)
    write_llm(folder / LLM, source, kind, half)
    decoder, decoder_bits = _stored(file := reader(folder / LLM), llm_names(source), ranges)
    table = next(tensor for tensor in file.tensors if tensor.name == "token_embd.weight")
    recipe |= decoder
    return Written(
        recipe=recipe,
        shape=architecture.shape(context, half_cache=kind != "F32").model_copy(update={"chunk": CHUNK}),
        limits=limits_for(precision),
        bits={"vision encoder": bits, "decoder": decoder_bits},
        widened=[name for name in recipe if half and recipe[name] == "F32"],
        table=TablePlace(type=table.tensor_type.name, offset=table.data_offset),
        notes=tuple(notes),
    )


def _stored(
    file: Any, names: Mapping[str, str], linears: Mapping[str, Range]
) -> tuple[dict[str, str], float]:
    """Each linear layer's type as it is in the file, and their bits a weight."""
    tensors = {tensor.name: tensor for tensor in file.tensors}
    found = {name: tensors[f"{names[name]}.weight"] for name in names if name in linears}
    bits = 8 * sum(t.n_bytes for t in found.values()) / sum(t.n_elements for t in found.values())
    return {name: tensor.tensor_type.name for name, tensor in found.items()}, bits
