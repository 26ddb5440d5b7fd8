"""The decoder: embeddings and a KV cache in; the last position's logits and the new cache rows out.

The portable graph uses only primitive operators and takes its mask as an input, so TensorRT 10 reads it as
it is. The tuned one has ONNX Runtime's own attention, which reads and writes the cache in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from deixis.export.graphs.layers import MICROSOFT, Layers
from deixis.export.layer_plan import FloatType
from deixis.runtime.backends.runner import cache_names
from deixis.runtime.manifest import Shape
from deixis.runtime.tensorrt.shapes import padded

HIDDEN = "hidden"
"""`hidden.N` is the output of layer N, where the graph can be cut."""


@dataclass(frozen=True)
class _Step:
    """The values that every layer shares."""

    new: tuple[str, str]
    """The cosines and sines of the new positions."""
    every: tuple[str, str] | None
    """Those of the past and the new, if the cached keys are without their bias."""
    mask: str
    cache_type: FloatType


Cache = list[tuple[str, str]]
Attention = Callable[[str, str, Cache], str]
"""From a block's name, its normed input and the names of its cache."""


def can_fuse(shape: Shape) -> bool:
    """What GroupQueryAttention asks for on a CPU."""
    return shape.cache_dtype == "float32" and shape.head_size % 16 == 0


def build_decoder(layers: Layers, shape: Shape) -> None:
    graph, spec = layers.graph, layers.source.architecture.decoder
    hidden, names = graph.input("embeddings", np.float32, ["new", spec.width]), cache_names(spec.layers)
    attention = (_fused if layers.tuned else _portable)(layers, shape)
    for number in range(spec.layers):
        name = f"decoder.{number}"
        normed = layers.rms_norm(f"{name}.norm1", hidden, spec.eps, f"{name}.q")
        mixed = attention(name, normed, names[2 * number : 2 * number + 2])
        if number == spec.layers - 1:  # Nothing reads the other positions any more.
            hidden, mixed = graph.slice(hidden, 0, -1), graph.slice(mixed, 0, -1)
        hidden = graph.op("Add", hidden, layers.linear(f"{name}.o", mixed))
        normed = layers.rms_norm(f"{name}.norm2", hidden, spec.eps, f"{name}.up")
        gate = layers.linear(f"{name}.gate", normed)
        gate = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        wide = graph.op("Mul", gate, layers.linear(f"{name}.up", normed))
        hidden = graph.op("Add", hidden, layers.linear(f"{name}.down", wide))
        hidden = graph.name(f"{HIDDEN}.{number}", hidden)

    last = layers.rms_norm("decoder.norm", hidden, spec.eps, "decoder.head")
    graph.output("logits", layers.linear("decoder.head", last), np.float32, [1, spec.vocabulary])


def _fused(layers: Layers, shape: Shape) -> Attention:
    graph, spec, rows = layers.graph, layers.source.architecture.decoder, padded(shape.context)
    lengths = graph.input("last", np.int32, [1]), graph.input("total", np.int32, [1])
    angles = [graph.reshape(table, rows, -1) for table in _rotary_tables(layers, rows)]
    sizes = {"num_heads": spec.heads, "kv_num_heads": spec.kv_heads, "do_rotary": 1}
    buffer: list[int | str] = [1, spec.kv_heads, "capacity", spec.head_size]

    def attention(name: str, hidden: str, cache: Cache) -> str:
        new = [
            graph.op("Unsqueeze", layers.linear(f"{name}.{p}", hidden), graph.constant([0])) for p in "qkv"
        ]
        past = [graph.input(each, np.float32, buffer) for each, _ in cache]
        mixed = graph.op("GroupQueryAttention", *new, *past, *lengths, *angles, domain=MICROSOFT, **sizes)
        graph.more_outputs([each for _, each in cache], np.float32, buffer)
        return graph.reshape(mixed, -1, spec.heads * spec.head_size)

    return attention


def _portable(layers: Layers, shape: Shape) -> Attention:
    graph, spec = layers.graph, layers.source.architecture.decoder
    positions = graph.input("positions", np.int32, ["new"])
    mask = graph.input("mask", np.float32, ["new", "total"])
    cache_type = np.float16 if shape.cache_dtype == "float16" else np.float32
    rows, every = padded(shape.context), None
    for past, _ in cache_names(spec.layers):
        graph.input(past, cache_type, ["past", spec.kv_heads, spec.head_size])
    if cache_type is np.float16 and layers.source.has("decoder.0.k.bias"):
        total, new = (graph.op("Shape", mask), graph.op("Shape", positions))
        length = graph.op("Sub", graph.slice(total, 0, 1), new)
        counted = graph.weight("rotary.positions", np.arange(rows, dtype=np.int32))
        earlier = graph.op("Slice", counted, graph.constant([0]), length, graph.constant([0]))
        every = _rotations(layers, graph.op("Concat", earlier, positions, axis=0), rows)
    return partial(_attention, layers, _Step(_rotations(layers, positions, rows), every, mask, cache_type))


def _rotary_tables(layers: Layers, context: int) -> tuple[str, str]:
    """Looked up, because a GPU's fast sine is poor at angles in the thousands."""
    graph, spec = layers.graph, layers.source.architecture.decoder
    exponents = np.arange(0, spec.head_size, 2, dtype=np.float32) / np.float32(spec.head_size)
    rates = 1 / (spec.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    angles = np.arange(context, dtype=np.float32)[:, None, None] * rates
    return graph.weight("rotary.cos", np.cos(angles)), graph.weight("rotary.sin", np.sin(angles))


def _rotations(layers: Layers, positions: str, context: int) -> tuple[str, str]:
    graph = layers.graph
    cos, sin = (graph.op("Gather", table, positions, axis=0) for table in _rotary_tables(layers, context))
    return graph.op("Concat", cos, cos, axis=2), graph.op("Concat", graph.op("Neg", sin), sin, axis=2)


def _attention(layers: Layers, step: _Step, name: str, hidden: str, cache: Cache) -> str:
    graph, spec = layers.graph, layers.source.architecture.decoder
    size, row = spec.head_size, [spec.kv_heads, spec.head_size]

    def heads(part: str, count: int, biased: bool = True) -> str:
        return graph.reshape(layers.linear(f"{name}.{part}", hidden, biased), -1, count, size)

    def rotate(value: str, angles: tuple[str, str] = step.new) -> str:
        swapped = graph.op(
            "Concat", graph.slice(value, 2, size // 2), graph.slice(value, 2, 0, size // 2), axis=2
        )
        return graph.op("Add", graph.op("Mul", value, angles[0]), graph.op("Mul", swapped, angles[1]))

    def remember(value: str, past: str, new: str) -> str:
        value = graph.cast(value, np.float32, step.cache_type)
        graph.output(new, value, step.cache_type, ["new", *row])
        return graph.op("Concat", past, value, axis=0)

    # Queries are grouped by the KV head that they share, so the cache is broadcast and never repeated.
    queries = graph.op("Mul", rotate(heads("q", spec.heads)), graph.constant(size**-0.5, np.float32))
    queries = graph.reshape(queries, -1, spec.kv_heads, spec.heads // spec.kv_heads, size)
    keys = remember(rotate(heads("k", spec.kv_heads, biased=step.every is None)), *cache[0])
    keys = graph.cast(keys, step.cache_type, np.float32)
    if step.every is not None:  # Qwen2's key biases are in the hundreds, and in fp16 would drown the rest.
        bias = graph.weight(f"{name}.k.bias", layers.source.tensor(f"{name}.k.bias").reshape(1, *row))
        keys = graph.op("Add", keys, rotate(bias, step.every))
    values = remember(heads("v", spec.kv_heads), *cache[1])
    mixed = layers.attend(
        graph.transpose(queries, 1, 2, 0, 3),
        graph.transpose(graph.reshape(keys, -1, spec.kv_heads, 1, size), 1, 2, 3, 0),
        graph.transpose(graph.reshape(values, -1, spec.kv_heads, 1, size), 1, 2, 0, 3),
        step.cache_type,
        step.mask,
    )
    return graph.reshape(graph.transpose(mixed, 2, 0, 1, 3), -1, spec.heads * size)
