"""The language model as a GGUF file that llama.cpp's own tools load."""

import ctypes
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from deixis.calib.quant.quantize import round_to_nearest
from deixis.calib.recipe_file import TENSOR_TYPES
from deixis.errors import InputError
from deixis.export.backends.gguf.files import Entry, blocks, gguf_file
from deixis.export.backends.gguf.types import is_file_type, type_name
from deixis.export.backends.gguf.vocabulary import add_vocabulary
from deixis.export.job import Job
from deixis.models.families.architecture import stacked
from deixis.models.source import Source
from deixis.runtime.backends.gguf.library import llama, logged

_LAYER = {
    **{"norm1": "attn_norm", "q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"},
    **{"norm2": "ffn_norm", "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"},
    **{"q_norm": "attn_q_norm", "k_norm": "attn_k_norm"},
}
_WORKING_BYTES = 1 << 28


def llm_names(source: Source) -> dict[str, str]:
    """From a layer's name to llama.cpp's. With no head, it uses the embeddings."""
    names = stacked("decoder", "blk", source.architecture.decoder.layers, _LAYER)
    names = {"decoder.embed": "token_embd", **names, "decoder.norm": "output_norm"}
    return names if source.tied else names | {"decoder.head": "output"}


def write_llm(path: Path, job: Job) -> None:
    """For a file type, llama.cpp rounds a plain file. For a recipe, the blocks are written as they are."""
    api, source, spec = llama(), job.source, job.source.architecture.decoder
    entries = {
        f"{theirs}.{role}": _entry(job, ours, role)
        for ours, theirs in llm_names(source).items()
        for role in ("weight", "bias")
        if source.has(f"{ours}.{role}")
    }
    usual = Counter(entry.kind for entry in entries.values() if len(entry.shape) > 1).most_common(1)[0][0]
    kind = type_name(job.recipe.name) if is_file_type(job.recipe) else None
    plain = path if kind in (None, "F32", "F16") else path.with_suffix(".plain")
    with gguf_file(plain, spec.kind, entries) as writer:
        writer.add_name(source.checkpoint.name)
        writer.add_file_type(
            getattr(api, "LLAMA_FTYPE_" + ("ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"))
        )
        writer.add_block_count(spec.layers)
        writer.add_context_length(spec.context)
        writer.add_embedding_length(spec.width)
        writer.add_feed_forward_length(source.shape("decoder.0.up.weight")[0])
        writer.add_head_count(spec.heads)
        writer.add_head_count_kv(spec.kv_heads)
        writer.add_key_length(spec.head_size)
        writer.add_value_length(spec.head_size)
        writer.add_rope_dimension_count(spec.head_size)
        writer.add_rope_freq_base(spec.rope_theta)
        if spec.rope_sections:
            writer.add_rope_dimension_sections([*spec.rope_sections, 0])
            writer.add_num_deepstack_layers(len(source.architecture.vision.deepstack))
        writer.add_layer_norm_rms_eps(spec.eps)
        writer.add_vocab_size(spec.vocabulary)
        add_vocabulary(writer, source)
    if kind and plain != path:
        _quantize(plain, path, kind)
        plain.unlink()


def interleaved(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """transformers rotates a channel with the one half a head away. llama.cpp's Llama, with its neighbour."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _entry(job: Job, layer: str, role: str) -> Entry:
    source, spec = job.source, job.source.architecture.decoder
    shape = source.shape(name := f"{layer}.{role}")
    plan = job.plan.get(layer) if role == "weight" else None
    if layer == "decoder.embed":  # A rounding that is fitted to a tied head would not suit the table.
        head = job.plan["decoder.head"]
        plan = replace(head, weights="int8" if head.quantized else "fp32" if job.exact else "fp16")
    kind = TENSOR_TYPES[plan.weights if plan else "fp32"]

    def read() -> NDArray[Any]:
        rows: NDArray[Any] = source.tensor(name)
        if plan and plan.quantized:
            rounded = (
                job.rounded(layer, rows.T) if layer in job.plan else round_to_nearest(rows.T, plan.scheme)
            )
            rows = blocks(rounded, kind)
        turned = spec.kind == "llama" and layer.endswith((".q", ".k"))
        return interleaved(rows, spec.head_size) if turned else rows

    return Entry(shape, kind, read)


def _quantize(plain: Path, path: Path, kind: str) -> None:
    api = llama()
    settings = api.llama_model_quantize_default_params()
    settings.ftype, settings.max_buf_size = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}"), _WORKING_BYTES
    with logged() as log:
        status = api.llama_model_quantize(os.fsencode(plain), os.fsencode(path), ctypes.byref(settings))
    if status:
        full = shutil.disk_usage(path.parent).free < _WORKING_BYTES
        mend = "Free some space on the disk." if full else "Try another --precision."
        raise InputError(f"llama.cpp can't write {kind}: {log.reason}. {mend}")
