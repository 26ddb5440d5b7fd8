"""The decoder: embeddings and a KV cache in; the last position's logits and the new cache rows out."""

import numpy as np

from deixis.export.graphs.attention import DecoderAttention
from deixis.export.graphs.layers import Layers, Norm

CUT = "cut"
"""The values named `cut.N.*` are all that layer N hands on, so a graph can be cut there."""


def build_decoder(layers: Layers) -> None:
    """All of it, in one graph."""
    numbers = range(layers.source.architecture.decoder.layers)
    _logits(layers, _blocks(layers, numbers, _first_norm(layers, numbers.stop)))


def build_decoder_part(layers: Layers, numbers: range) -> None:
    """A run of layers. The last part gives only the last position, for the graph of `build_head`."""
    spec = layers.source.architecture.decoder
    graph, hidden = layers.graph, _blocks(layers, numbers, None)
    if numbers.stop == spec.layers:
        graph.output("hidden", graph.slice(hidden, 0, -1), [1, spec.width])
    else:
        graph.output("hidden", hidden, ["new", layers.source.architecture.shape().row_width(numbers.stop)])


def build_head(layers: Layers) -> None:
    """It is given one row. If that were fixed, TensorRT would widen an int8 matrix whole at every run."""
    spec = layers.source.architecture.decoder
    hidden = layers.graph.input("embeddings", np.float32, ["new", spec.width])
    _logits(layers, layers.norm(_first_norm(layers, spec.layers), hidden), "new")


def _blocks(layers: Layers, numbers: range, last_norm: Norm | None) -> str:
    graph, spec = layers.graph, layers.source.architecture.decoder
    shape = layers.source.architecture.shape()
    hidden = graph.input("embeddings", np.float32, ["new", shape.row_width(numbers.start)])
    attention, deep = DecoderAttention(layers), []
    if count := max(
        shape.deepstack - numbers.start, 0
    ):  # What DeepStack adds after each of the first layers.
        hidden, *deep = (
            graph.slice(hidden, 1, n * spec.width, (n + 1) * spec.width) for n in range(1 + count)
        )
    hidden, normed = layers.enter(hidden, _first_norm(layers, numbers.start))
    for number in numbers:
        name, mixed = f"decoder.{number}", attention(number, normed)
        if number == spec.layers - 1:  # Nothing reads the other positions any more.
            kept = 1 if last_norm else 2  # TensorRT's number of rows must vary, as in `build_head`.
            hidden, mixed = graph.slice(hidden, 0, -kept), graph.slice(mixed, 0, -kept)
        norm = Norm(f"{name}.norm2", spec.eps, f"{name}.up")
        hidden, normed = layers.add_and_norm(hidden, f"{name}.o", mixed, norm)
        gate, up = layers.silu(layers.linear(f"{name}.gate", normed)), layers.linear(f"{name}.up", normed)
        fits = layers.compute_type(layers.job, f"{name}.down")  # The product may outgrow its factors' type.
        wide = graph.op("Mul", *graph.widest(gate, up, least=fits))
        following = _first_norm(layers, number + 1) if number + 1 in numbers else last_norm
        if deep:
            hidden = layers.add_rows(hidden, deep.pop(0), _first_norm(layers, number + 1))
        if following is None:
            hidden = layers.add(hidden, f"{name}.down", wide)
            return graph.op("Concat", hidden, *deep, axis=1) if deep else hidden
        hidden, normed = layers.add_and_norm(hidden, f"{name}.down", wide, following)
        deep = [graph.op("Identity", each) for each in deep]  # Each cut needs values of its own.
        for role, value in (("hidden", hidden), ("normed", normed), *enumerate(deep)):
            graph.label(f"{CUT}.{number}.{role}", value, ["rows", spec.width])
    return normed


def _first_norm(layers: Layers, number: int) -> Norm:
    """Of a layer, or of the head that follows the last one."""
    spec = layers.source.architecture.decoder
    if number == spec.layers:
        return Norm("decoder.norm", spec.eps, "decoder.head")
    return Norm(f"decoder.{number}.norm1", spec.eps, f"decoder.{number}.q")


def _logits(layers: Layers, normed: str, rows: int | str = 1) -> None:
    logits = layers.graph.cast(layers.linear("decoder.head", normed), np.float32)
    layers.graph.output("logits", logits, [rows, layers.source.architecture.decoder.vocabulary])
