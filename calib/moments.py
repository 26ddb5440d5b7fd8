"""The inputs that each of the decoder's linear layers sees, as one matrix a layer."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deixis.calib.prompts import Pack
from deixis.models.blocks import Block
from deixis.models.source import Source
from deixis.runtime.types import Floats, Progress


def position_weights(kinds: np.ndarray, gradients: Floats) -> Floats:
    """They sum to 1. Half goes in equal parts to visual, hand and text positions, however few those are.

    The other half goes by how much the answer depends on the position in this layer.
    """
    _, kind, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    weights = 1 / (len(counts) * counts[kind]) + gradients / (gradients.sum(dtype=np.float64) or 1)
    return (weights / weights.sum()).astype(np.float32)


def layer_moments(
    source: Source,
    packs: Sequence[Pack],
    weights: Callable[[str], Floats | None],
    progress: Progress,
) -> Iterator[tuple[str, Floats, Tensor]]:
    """Each layer's name, its matrix, and its inputs' weighted outer product. It holds one block at a time.

    A layer with no `weights` is left out.
    """
    layers, hidden = source.architecture.decoder.layers, [torch.from_numpy(pack.rows) for pack in packs]
    sizes = [len(rows) for rows in hidden]
    for number in range(layers + 1):
        progress("Calibrating the decoder", number, layers + 1)
        block, moments = Block(source, number), dict[str, Tensor]()
        wanted = {name: each for name in block.layers if (each := weights(name)) is not None}
        roots = {name: torch.from_numpy(each).sqrt()[:, None].split(sizes) for name, each in wanted.items()}
        for at, pack in enumerate(packs):
            hidden[at] = block.final_norm(hidden[at]) if block.is_head else block.run(hidden[at], pack.places)
            for name in wanted:
                inputs = (hidden[at] if block.is_head else block.seen[name][0]) * roots[name][at]
                moments[name] = moments[name].addmm_(inputs.T, inputs) if at else inputs.T @ inputs
        block.seen.clear()
        for name in wanted:
            yield name, block.tensors[f"{name}.weight"].numpy().T, moments.pop(name)
