"""The vision encoder with its projector: a batch of uint8 frames in, each frame's tokens out."""

import numpy as np

from deixis.export.graphs.attention import rotate
from deixis.export.graphs.builder import MICROSOFT
from deixis.export.graphs.layers import Layers, Norm


def build_vision(layers: Layers) -> None:
    graph, source, architecture = layers.graph, layers.source, layers.source.architecture
    spec, deep = architecture.vision, list[str]()
    batch: int | str = 1 if layers.flavour == "cpu" else "batch"  # A CPU gains nothing from more.

    def first_norm(number: int) -> Norm:
        if number == spec.layers:
            return Norm("vision.norm", spec.final_eps or spec.eps)
        name = f"vision.{number}"
        return Norm(
            f"{name}.norm1", spec.eps, f"{name}.qkv" if f"{name}.qkv" in layers.job.plan else f"{name}.q"
        )

    hidden = _embed(layers, graph.input("frames", np.uint8, [batch, *architecture.pixels.shape]))
    hidden, normed = layers.enter(hidden, first_norm(0))
    for number in range(spec.layers):
        name = f"vision.{number}"
        mixed, norm = _attention(layers, name, normed), Norm(f"{name}.norm2", spec.eps, f"{name}.fc1")
        hidden, normed = layers.add_and_norm(hidden, f"{name}.o", mixed, norm)
        wide = layers.gelu(f"{name}.fc1", normed, spec.gelu)
        if source.has(f"{(following := first_norm(number + 1)).name}.weight"):
            hidden, normed = layers.add_and_norm(hidden, f"{name}.fc2", wide, following)
        else:
            normed = layers.add(hidden, f"{name}.fc2", wide)
        if number in spec.deepstack:
            deep.append(
                graph.cast(_project(layers, f"projector.{spec.deepstack.index(number)}", hidden), np.float32)
            )
    patches = graph.slice(normed, 1, 1) if source.has("vision.cls") else normed
    tokens = _arrange(layers, graph.cast(_project(layers, "projector", patches), np.float32))
    tokens = graph.op("Concat", tokens, *deep, axis=2) if deep else tokens
    graph.output("tokens", tokens, [batch, spec.tokens, architecture.shape().row_width()])


def _embed(layers: Layers, frames: str) -> str:
    """Cuts the frames into patches, normalises them, and embeds them with one product in fp32."""
    graph, source, pixels = layers.graph, layers.source, layers.source.architecture.pixels
    spec = source.architecture.vision
    levels, channels = graph.cast(frames, np.float32), pixels.shape[2]
    if (sides := tuple(each * spec.patch for each in spec.sides)) != pixels.shape[:2]:
        levels = graph.slice(graph.slice(levels, 1, 0, sides[0]), 2, 0, sides[1])
    rows = graph.reshape(levels, -1, spec.patch, spec.grid, spec.patch * channels)
    patches = graph.reshape(graph.transpose(rows, 0, 2, 1, 3), -1, spec.patches, spec.patch**2 * channels)
    mean, std = (np.tile(each, spec.group * spec.patch**2) for each in (pixels.mean, pixels.std))
    patches = graph.op("Sub", patches, graph.weight("pixels.mean", (255 * mean).astype(np.float32)))
    patches = graph.op("Div", patches, graph.weight("pixels.std", (255 * std).astype(np.float32)))
    kernel = source.tensor("vision.patch.weight").transpose(2, 3, 1, 0).reshape(-1, spec.width)
    hidden = graph.op("MatMul", patches, graph.weight("vision.patch.weight", kernel))
    added = source.tensor("vision.position.weight").reshape(-1, spec.width)
    added[-spec.patches :] += source.tensor("vision.patch.bias")
    if source.has("vision.cls"):  # It comes in with its position, on a row of zeros.
        added[0] += source.tensor("vision.cls").reshape(-1)
        hidden = graph.op("Pad", hidden, graph.constant([0, 1, 0, 0, 0, 0]))
    return graph.op("Add", hidden, graph.weight("vision.position.weight", added[None]))


def _project(layers: Layers, name: str, hidden: str) -> str:
    graph, spec = layers.graph, layers.source.architecture.vision
    down, across = spec.merge
    cells = graph.reshape(hidden, -1, down, spec.grid // across, across * spec.width)
    count = spec.patches // (down * across)
    merged = graph.reshape(graph.transpose(cells, 0, 2, 1, 3), -1, count, down * across * spec.width)
    if name in layers.job.plan:
        return layers.linear(name, merged)
    if layers.source.has(f"{name}.norm.weight"):
        merged = layers.norm(Norm(f"{name}.norm", spec.projector_eps), merged)
    return layers.linear(f"{name}.fc2", layers.gelu(f"{name}.fc1", merged, spec.projector_gelu))


def _arrange(layers: Layers, tokens: str) -> str:
    """Pools the tokens, and puts in the newlines."""
    graph, architecture = layers.graph, layers.source.architecture
    spec, width = architecture.vision, architecture.decoder.width
    cells = spec.cells[0] * spec.cells[1]
    if spec.pooling:
        grid = graph.reshape(graph.transpose(tokens, 0, 2, 1), -1, width, spec.grid, spec.grid)
        if spec.pooling == "bilinear":
            sizes = graph.op("Concat", graph.size(grid, 0), graph.constant([width, *spec.cells]), axis=0)
            grid = graph.op("Resize", grid, "", "", sizes, mode="linear")
        else:
            grid = graph.op(f"{spec.pooling.title()}Pool", grid, kernel_shape=[2, 2], strides=[2, 2])
        tokens = graph.transpose(graph.reshape(grid, -1, width, cells), 0, 2, 1)
    if lines := spec.newlines:
        newlines = np.zeros((1, cells // lines + 1, width), np.float32)
        newlines[0, -1] = layers.source.tensor("newline")
        rows = graph.op(
            "Pad", graph.reshape(tokens, -1, cells // lines, width), graph.constant([0, 0, 0, 0, 1, 0])
        )
        tokens = graph.reshape(
            graph.op("Add", rows, graph.weight("newline", newlines)), -1, spec.tokens, width
        )
    return tokens


def _rotated(layers: Layers, value: str, theta: float) -> str:
    """Half of a head's frequencies turn with the patch's row, and the others with its column."""
    graph, spec = layers.graph, layers.source.architecture.vision
    size, kind = spec.width // spec.heads, graph.type_of(value)
    rates = theta ** -(np.arange(0, size // 2, 2) / (size // 2))
    angles = (np.indices(spec.sides).reshape(2, -1).T[..., None] * rates).reshape(1, spec.patches, 1, -1)
    tables = {"cos": [np.cos(angles)] * 2, "sin": [-np.sin(angles), np.sin(angles)]}
    cos, sin = (
        graph.weight(f"rotary.{name}.{kind}", np.concatenate(each, 3).astype(kind))
        for name, each in tables.items()
    )
    heads = graph.reshape(value, -1, spec.patches, spec.heads, size)
    return graph.reshape(rotate(graph, heads, cos, sin, 3, size), -1, spec.patches, spec.width)


def _attention(layers: Layers, name: str, hidden: str) -> str:
    graph, spec, kind = (
        layers.graph,
        layers.source.architecture.vision,
        layers.attention_type(layers.job, name),
    )
    if f"{name}.qkv" in layers.job.plan:
        fused = layers.linear(f"{name}.qkv", hidden)
        projected = [graph.slice(fused, 2, at * spec.width, (at + 1) * spec.width) for at in range(3)]
    else:
        projected = [layers.linear(f"{name}.{part}", hidden) for part in "qkv"]
    if spec.rope_theta:
        projected[:2] = (_rotated(layers, each, spec.rope_theta) for each in projected[:2])
    if layers.flavour != "portable":
        projected = [graph.cast(each, kind) for each in projected]
        return graph.op("MultiHeadAttention", *projected, domain=MICROSOFT, num_heads=spec.heads)
    head_size, count = spec.width // spec.heads, spec.patches + layers.source.has("vision.cls")
    projected[0] = graph.op("Mul", projected[0], graph.constant(head_size**-0.5, np.float32))
    queries, keys, values = (
        graph.reshape(graph.cast(each, kind), -1, count, spec.heads, head_size) for each in projected
    )
    mixed = layers.attend(
        graph.transpose(queries, 0, 2, 1, 3),
        graph.transpose(keys, 0, 2, 3, 1),
        graph.transpose(values, 0, 2, 1, 3),
    )
    return graph.reshape(graph.transpose(mixed, 0, 2, 1, 3), -1, count, spec.width)
