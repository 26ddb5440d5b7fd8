"""The vision encoder with its projector: one frame's pixels in, its tokens out."""

import numpy as np

from deixis.export.graphs.layers import MICROSOFT, Layers
from deixis.models.architecture import PROJECTOR_EPS, Gelu


def build_vision(layers: Layers) -> None:
    graph, source, architecture = layers.graph, layers.source, layers.source.architecture
    spec, size = architecture.vision, architecture.pixels.size
    hidden = _embed(layers, graph.input("pixels", np.float32, [1, 3, size, size]))

    def add(hidden: str, branch: str, scale: str) -> str:
        scaled = graph.op("Mul", branch, layers.parameter(scale)) if source.has(scale) else branch
        return graph.op("Add", hidden, scaled)

    for number in range(spec.layers):
        name = f"vision.{number}"
        reader = f"{name}.qkv" if f"{name}.qkv" in layers.plan else f"{name}.q"
        mixed = _attention(layers, name, layers.layer_norm(f"{name}.norm1", hidden, spec.eps, reader))
        hidden = add(hidden, layers.linear(f"{name}.o", mixed), f"{name}.scale1")
        normed = layers.layer_norm(f"{name}.norm2", hidden, spec.eps, f"{name}.fc1")
        hidden = add(hidden, _mlp(layers, name, normed, spec.gelu), f"{name}.scale2")
    if source.has("vision.norm.weight"):
        hidden = layers.layer_norm("vision.norm", hidden, spec.final_eps or spec.eps)
    if source.has("vision.cls"):
        hidden = graph.slice(hidden, 1, 1)
    tokens = _arrange(layers, _project(layers, hidden))
    graph.output("tokens", tokens, np.float32, [spec.tokens, architecture.decoder.width])


def _embed(layers: Layers, pixels: str) -> str:
    graph, spec = layers.graph, layers.source.architecture.vision
    kernel, bias = layers.parameter("vision.patch.weight"), layers.parameter("vision.patch.bias")
    patches = graph.op("Conv", pixels, kernel, bias, strides=[spec.patch] * 2)
    hidden = graph.transpose(graph.reshape(patches, 1, spec.width, spec.grid**2), 0, 2, 1)
    if layers.source.has("vision.cls"):
        hidden = graph.op("Concat", layers.parameter("vision.cls"), hidden, axis=1)
    return graph.op("Add", hidden, layers.parameter("vision.position.weight"))


def _mlp(layers: Layers, name: str, hidden: str, gelu: Gelu) -> str:
    wide = layers.linear(f"{name}.fc1", hidden)
    wide = layers.graph.op("Gelu", wide, approximate="tanh" if gelu == "tanh" else "none")
    return layers.linear(f"{name}.fc2", wide)


def _project(layers: Layers, hidden: str) -> str:
    graph, spec = layers.graph, layers.source.architecture.vision
    down, across = spec.merge
    cells = graph.reshape(hidden, spec.grid // down, down, spec.grid // across, across * spec.width)
    merged = graph.reshape(graph.transpose(cells, 0, 2, 1, 3), -1, down * across * spec.width)
    if "projector" in layers.plan:
        return layers.linear("projector", merged)
    if layers.source.has("projector.norm.weight"):
        merged = layers.layer_norm("projector.norm", merged, PROJECTOR_EPS)
    return _mlp(layers, "projector", merged, spec.projector_gelu)


def _arrange(layers: Layers, tokens: str) -> str:
    """Pools the tokens, and puts in the newlines."""
    graph, architecture = layers.graph, layers.source.architecture
    spec, width = architecture.vision, architecture.decoder.width
    if spec.pooling:
        grid = graph.reshape(graph.transpose(tokens, 1, 0), 1, width, spec.grid, spec.grid)
        if spec.pooling == "bilinear":
            grid = graph.op("Resize", grid, "", "", graph.constant([1, width, *spec.cells]), mode="linear")
        else:
            grid = graph.op(f"{spec.pooling.title()}Pool", grid, kernel_shape=[2, 2], strides=[2, 2])
        tokens = graph.transpose(graph.reshape(grid, width, -1), 1, 0)
    if lines := spec.newlines:
        newlines = graph.weight("newline", np.tile(layers.source.tensor("newline"), (lines, 1, 1)))
        tokens = graph.op("Concat", graph.reshape(tokens, lines, -1, width), newlines, axis=1)
        tokens = graph.reshape(tokens, -1, width)
    return tokens


def _attention(layers: Layers, name: str, hidden: str) -> str:
    graph, spec = layers.graph, layers.source.architecture.vision
    if (last := f"{name}.qkv") in layers.plan:
        fused = layers.linear(last, hidden)
        projected = [graph.slice(fused, 2, at * spec.width, (at + 1) * spec.width) for at in range(3)]
    else:
        projected, last = [layers.linear(f"{name}.{part}", hidden) for part in "qkv"], f"{name}.v"
    if layers.tuned:
        return graph.op("MultiHeadAttention", *projected, domain=MICROSOFT, num_heads=spec.heads)
    head_size, value_type = spec.width // spec.heads, layers.plan[last].compute
    queries, keys, values = (graph.reshape(each, 1, -1, spec.heads, head_size) for each in projected)
    queries = graph.op("Mul", queries, graph.constant(head_size**-0.5, np.float32))
    mixed = layers.attend(
        graph.transpose(queries, 0, 2, 1, 3),
        graph.transpose(keys, 0, 2, 3, 1),
        graph.transpose(graph.cast(values, np.float32, value_type), 0, 2, 1, 3),
        value_type,
    )
    return graph.reshape(graph.transpose(mixed, 0, 2, 1, 3), 1, -1, spec.width)
