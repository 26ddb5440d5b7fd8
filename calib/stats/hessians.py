"""Each decoder layer's Hessian for GPTQ, which is the weighted outer product of the layer's inputs."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deixis.calib.stats.prompts import Pack
from deixis.models.reference.blocks import Blocks
from deixis.models.source import Source
from deixis.runtime.types import Floats, Progress

_BAND = 512


def position_weights(kinds: np.ndarray, gradients: Floats) -> Floats:
    """They sum to 1. Half goes in equal parts to visual, hand and text positions, however few those are.

    The other half goes by how much the answer depends on the position in this layer.
    """
    _, kind, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    weights = 1 / (len(counts) * counts[kind]) + gradients / (gradients.sum(dtype=np.float64) or 1)
    return (weights / weights.sum()).astype(np.float32)


def layer_hessians(
    source: Source,
    packs: Sequence[Pack],
    weights: Callable[[str], Floats | None],
    device: torch.device,
    progress: Progress,
) -> Iterator[tuple[str, Tensor]]:
    """Each layer's name and its Hessian, which lies on `device`. It holds one block at a time.

    A layer with no `weights` is left out.
    """
    layers, hidden = source.architecture.decoder.layers, [torch.from_numpy(pack.rows) for pack in packs]
    blocks, sizes = Blocks(source, device), [len(rows) for rows in hidden]
    for number in range(layers + 1):
        progress("Calibrating the decoder", number, layers + 1)
        block, hessians = blocks[number], dict[str, Tensor]()
        wanted = {name: each for name in block.linears if (each := weights(name)) is not None}
        roots = {name: torch.from_numpy(each).sqrt()[:, None].split(sizes) for name, each in wanted.items()}
        for at, pack in enumerate(packs):
            result = block.run(hidden[at].to(device), pack.places(device))
            seen = {name: result if block.is_head else block.seen[name][0] for name in wanted}
            hidden[at] = result.cpu()
            block.seen.clear()
            for name in wanted:
                inputs = seen.pop(name) * roots[name][at].to(device)
                if not at:
                    hessians[name] = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
                _add_upper_half(hessians[name], inputs)
        del block
        for name in wanted:
            yield name, _mirrored(hessians.pop(name))


def _add_upper_half(hessian: Tensor, inputs: Tensor) -> None:
    """It is symmetric, so this spares nearly half of the arithmetic."""
    for start in range(0, len(hessian), _BAND):
        hessian[start : start + _BAND, start:].addmm_(inputs[:, start : start + _BAND].T, inputs[:, start:])


def _mirrored(hessian: Tensor) -> Tensor:
    for stop in range(_BAND, len(hessian), _BAND):
        hessian[stop:, stop - _BAND : stop] = hessian[stop - _BAND : stop, stop:].T
    return hessian
