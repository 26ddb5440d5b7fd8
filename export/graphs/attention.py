"""The decoder's attention over its KV cache, with rotary positions that are an input of their own.

The portable form has only operators that TensorRT 10.3 reads. It is folded: the query heads that share a
KV head go into the sequence axis, so the cache is neither repeated nor broadcast, and TensorRT fuses it.
The other form is ONNX Runtime's GroupQueryAttention, which reads and writes the cache in place.
"""

from functools import cached_property

import numpy as np

from deixis.calib.stats.attention import key_centre, rotary_angles
from deixis.export.graphs.builder import MICROSOFT, Graph
from deixis.export.graphs.layers import Layers, Norm
from deixis.export.layer_plan import FloatType
from deixis.runtime.backends.graph_inputs import cache_names, padded

PAST_ROWS = "past.rows"
"""The node that reads from the first portable layer's cache how many rows every layer is fed."""


def rotate(graph: Graph, heads: str, cos: str, sin: str, axis: int, size: int) -> str:
    """Turns each channel with the one half a head away. The first half of `sin` is negated already."""
    halves = graph.slice(heads, axis, size // 2), graph.slice(heads, axis, 0, size // 2)
    swapped = graph.op("Concat", *halves, axis=axis)
    return graph.op("Add", graph.op("Mul", heads, cos), graph.op("Mul", swapped, sin))


class DecoderAttention:
    """Adds the attention of one graph's layers. What they share is added once, when it is first needed."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._graph, self._spec = layers, layers.graph, layers.source.architecture.decoder
        self._positions = self._graph.input(
            "positions", np.int32, ["new", 3] if self._spec.rope_sections else ["new"]
        )
        self._masks: dict[FloatType, str] = {}
        self._visible = ""

    def __call__(self, number: int, normed: str) -> str:
        kind = self._layers.attention_type(self._layers.job, f"decoder.{number}")
        fusing_type = {"cpu": np.float32, "cuda": np.float16}.get(self._layers.flavour)
        form = self._in_place if kind is fusing_type and self._spec.head_size % 8 == 0 else self._folded
        return form(f"decoder.{number}", normed, kind, cache_names([number]))

    def _in_place(self, name: str, normed: str, kind: FloatType, cache: list[tuple[str, str]]) -> str:
        graph, layers, spec = self._graph, self._layers, self._spec

        def batched(value: str) -> str:
            return graph.op("Unsqueeze", value, graph.constant([0]))

        def rotated(value: str) -> str:
            rows = self._own_rows if spec.rope_sections else self._tables
            tables = (graph.cast(table, graph.type_of(value)) for table in rows)
            return graph.op("RotaryEmbedding", batched(value), self._position_ids, *tables, domain=MICROSOFT)

        queries, keys = (rotated(self._projected(name, part, normed, kind)) for part in "qk")
        new = queries, self._centred(name, keys, kind, -1), batched(layers.linear(f"{name}.v", normed))
        buffer: list[int | str] = [1, spec.kv_heads, "capacity", spec.head_size]
        past = [graph.input(each, kind, buffer) for each, _ in cache]
        operands = *(graph.cast(each, kind) for each in new), *past, *self._lengths
        mixed = graph.op(
            "GroupQueryAttention",
            *operands,
            domain=MICROSOFT,
            num_heads=spec.heads,
            kv_num_heads=spec.kv_heads,
        )
        graph.more_outputs([each for _, each in cache], kind, buffer)
        return graph.reshape(mixed, -1, spec.heads * spec.head_size)

    def _folded(self, name: str, normed: str, kind: FloatType, cache: list[tuple[str, str]]) -> str:
        graph, layers, spec = self._graph, self._layers, self._spec
        size, shared, group = spec.head_size, spec.kv_heads, spec.heads // spec.kv_heads

        def rotated(value: str, heads: int) -> str:
            value = graph.reshape(graph.cast(value, np.float32), -1, heads, size)
            return rotate(graph, value, *self._rotations, 2, size)

        def with_past(value: str, past: str, new: str) -> str:
            graph.output(new, value := graph.cast(value, kind), ["new", shared, size])
            joined = graph.op("Concat", graph.input(past, kind, ["past", shared, size]), value, axis=0)
            return graph.reshape(joined, 1, -1, shared, size)

        queries = rotated(self._projected(name, "q", normed, kind), spec.heads)
        queries = graph.cast(graph.op("Mul", queries, graph.constant(size**-0.5, np.float32)), kind)
        keys = rotated(self._projected(name, "k", normed, kind), shared)
        keys = self._centred(name, keys, kind, shared, size)
        values = graph.reshape(layers.linear(f"{name}.v", normed), -1, shared, size)
        mixed = layers.attend(
            graph.reshape(graph.transpose(queries, 1, 0, 2), 1, shared, -1, size),
            graph.transpose(with_past(keys, *cache[0]), 0, 2, 3, 1),
            graph.transpose(with_past(values, *cache[1]), 0, 2, 1, 3),
            self._mask(kind, cache[0][0], group),
        )
        mixed = graph.transpose(graph.reshape(mixed, spec.heads, -1, size), 1, 0, 2)
        return graph.reshape(mixed, -1, spec.heads * size)

    def _projected(self, name: str, part: str, normed: str, kind: FloatType) -> str:
        """Queries or keys. Their bias may be large, so it is added in fp32 wherever that keeps its bits.

        That is so for keys, which are centred before they are rounded, and for any attention in fp32.
        """
        graph, layers, layer = self._graph, self._layers, f"{name}.{part}"
        if layers.source.has(f"{layer}_norm.weight"):
            spec, norm = self._spec, Norm(f"{layer}_norm", self._spec.eps)
            heads = graph.reshape(layers.linear(layer, normed), -1, spec.head_size)
            wide = kind is np.float32 or not layers.job.ranges[norm.name].fits_half
            heads = layers.norm(norm, graph.cast(heads, np.float32) if wide else heads)
            return graph.reshape(heads, -1, layers.source.shape(f"{layer}.weight")[0])
        narrow = layers.compute_type(layers.job, layer) is np.float16
        if not narrow or (part == "q" and kind is np.float16) or not (bias := layers.bias(layer)):
            return layers.linear(layer, normed)
        return graph.op("Add", graph.cast(layers.product(layer, normed), np.float32), bias)

    def _centred(self, name: str, keys: str, kind: FloatType, *shape: int) -> str:
        """Rotated keys without what they all share, which softmax ignores and fp16 would spend bits on."""
        graph, source = self._graph, self._layers.source
        if kind is np.float32 or not source.has(f"{name}.k.bias"):
            return keys
        centre = graph.weight(f"{name}.k.centre", key_centre(source, name, self._layers.job.context))
        return graph.op("Sub", keys, graph.reshape(centre, 1, *shape))

    def _mask(self, kind: FloatType, past: str, group: int) -> str:
        """Added to the folded scores. It hides the rows of the cache beyond `length`, and later tokens."""
        graph = self._graph
        if not self._visible:
            rows = padded(self._layers.job.context)
            slots, new = map(self._count_to, (graph.size(past, 0, PAST_ROWS), graph.size(self._positions, 0)))
            held = graph.op("Less", slots, graph.input("length", np.int32, [1]))
            order = graph.op("Where", held, graph.constant([0], np.int32), graph.constant([rows], np.int32))
            keys, queries = graph.op("Concat", order, new, axis=0), graph.op("Concat", *[new] * group, axis=0)
            self._visible = graph.op(
                "LessOrEqual", graph.reshape(keys, 1, 1, 1, -1), graph.reshape(queries, 1, 1, -1, 1)
            )
        if kind not in self._masks:
            ends = (graph.constant(each, kind) for each in (0, -np.inf))
            self._masks[kind] = graph.op("Where", self._visible, *ends)
        return self._masks[kind]

    def _count_to(self, end: str) -> str:
        """0, 1, 2 and so on, as a slice of a constant."""
        graph = self._graph
        counted = graph.weight("counted", np.arange(padded(self._layers.job.context), dtype=np.int32))
        return graph.op("Slice", counted, graph.constant([0]), end, graph.constant([0]))

    @cached_property
    def _tables(self) -> tuple[str, str]:
        """Cosines and sines are looked up, because a GPU's fast sine is poor at angles in the thousands."""
        angles = rotary_angles(self._spec, padded(self._layers.job.context))
        return self._graph.weight("rotary.cos", np.cos(angles)), self._graph.weight(
            "rotary.sin", np.sin(angles)
        )

    @cached_property
    def _own_rows(self) -> list[str]:
        """The new tokens' rows of each table. In M-RoPE, each frequency comes from one of three rows."""
        graph, half = self._graph, self._spec.head_size // 2
        found = [graph.op("Gather", table, self._positions, axis=0) for table in self._tables]
        if not self._spec.rope_sections:
            return found
        chosen = graph.constant([axis * half + at for at, axis in enumerate(self._spec.rope_axes)])
        return [graph.op("Gather", graph.reshape(each, -1, 3 * half), chosen, axis=1) for each in found]

    @cached_property
    def _rotations(self) -> tuple[str, str]:
        graph, half = self._graph, self._spec.head_size // 2
        cos, sin = (graph.reshape(rows, -1, 1, half) for rows in self._own_rows)
        return graph.op("Concat", cos, cos, axis=2), graph.op("Concat", graph.op("Neg", sin), sin, axis=2)

    @cached_property
    def _position_ids(self) -> str:
        graph, positions = self._graph, self._positions
        if self._spec.rope_sections:  # Its tables are then the tokens' own rows, in order.
            positions = self._count_to(graph.size(positions, 0))
        return graph.reshape(graph.cast(positions, np.int64), 1, -1)

    @cached_property
    def _lengths(self) -> tuple[str, str]:
        return self._graph.input("last", np.int32, [1]), self._graph.input("total", np.int32, [1])
