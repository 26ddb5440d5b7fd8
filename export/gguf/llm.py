"""The language model as a GGUF file that llama.cpp's own tools load."""

import ctypes
import os
import shutil
from collections.abc import Container
from functools import partial
from pathlib import Path

from deixis.errors import InputError
from deixis.export.gguf.files import Entry, gguf_file
from deixis.export.gguf.vocabulary import add_vocabulary
from deixis.models.architecture import stacked
from deixis.models.source import Source
from deixis.runtime.llama.library import llama, logged
from deixis.runtime.types import Floats

_LAYER = {
    **{"norm1": "attn_norm", "q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"},
    **{"norm2": "ffn_norm", "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"},
}
_WORKING_BYTES = 1 << 28


def llm_names(source: Source) -> dict[str, str]:
    """From a layer's name to llama.cpp's. With no head, it uses the embeddings."""
    names = stacked("decoder", "blk", source.architecture.decoder.layers, _LAYER)
    names = {"decoder.embed": "token_embd", **names, "decoder.norm": "output_norm"}
    return names if source.tied else names | {"decoder.head": "output"}


def write_llm(path: Path, source: Source, kind: str, half: Container[str]) -> None:
    """`half` names the layers that may be stored in fp16 on the way to `kind`."""
    api, spec = llama(), source.architecture.decoder
    entries = {
        f"{theirs}.{role}": Entry(shape, ours in half and len(shape) > 1, partial(_read, source, ours, role))
        for ours, theirs in llm_names(source).items()
        for role in ("weight", "bias")
        if (shape := source.shape(f"{ours}.{role}"))
    }
    plain = path if kind in ("F32", "F16") else path.with_suffix(".plain")
    with gguf_file(plain, spec.kind, entries) as writer:
        writer.add_name(source.checkpoint.name)
        writer.add_file_type(api.LLAMA_FTYPE_ALL_F32 if kind == "F32" else api.LLAMA_FTYPE_MOSTLY_F16)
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
        writer.add_layer_norm_rms_eps(spec.eps)
        writer.add_vocab_size(spec.vocabulary)
        add_vocabulary(writer, source)
    if plain != path:
        _quantize(plain, path, kind)
        plain.unlink()


def interleaved(rows: Floats, head_size: int) -> Floats:
    """transformers rotates a channel with the one half a head away. llama.cpp's Llama, with its neighbour."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _read(source: Source, layer: str, role: str) -> Floats:
    tensor, spec = source.tensor(f"{layer}.{role}"), source.architecture.decoder
    turned = spec.kind == "llama" and layer.endswith((".q", ".k"))
    return interleaved(tensor, spec.head_size) if turned else tensor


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
