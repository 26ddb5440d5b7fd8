"""How much the answer depends on each linear layer of the decoder, position by position.

It takes one pass up through the blocks and one down, and holds one block and one pack at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deixis.calib.stats.prompts import Pack
from deixis.calib.stats.ranges import Range, range_of
from deixis.models.reference.blocks import Blocks
from deixis.models.source import Source
from deixis.runtime.types import Floats, Progress

_TEMPERATURE = 2
"""Softens the answers. A sure one has no gradient, and the few unsure ones would count alone."""


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Squared gradients of the answer at a layer's output: summed for each position, and for each channel."""

    positions: Floats
    outputs: Floats
    range: Range


def measure(
    source: Source, packs: Sequence[Pack], scratch: Path, device: torch.device, progress: Progress
) -> dict[str, Sensitivity]:
    """`scratch` holds each block's input between the passes."""
    layers, stage = source.architecture.decoder.layers, "Measuring each layer's effect"
    blocks = Blocks(source, device)

    def stored(number: int, at: int) -> Tensor:
        rows = np.load(scratch / f"{number}.{at}.npy") if number else packs[at].rows
        return torch.from_numpy(rows).to(device)

    for number in range(layers):
        progress(stage, number, 4 * layers)
        block = blocks[number]
        for at, pack in enumerate(packs):
            result = block.run(stored(number, at), pack.places(device))
            np.save(scratch / f"{number + 1}.{at}.npy", result.cpu().numpy())
            block.seen.clear()
        del block

    found: dict[str, Sensitivity] = {}
    generator, gradients = torch.Generator().manual_seed(0), [torch.empty(0)] * len(packs)
    for number in range(layers, -1, -1):
        progress(stage, 4 * layers - 3 * number, 4 * layers)
        block = blocks[number]
        for at, pack in enumerate(packs):
            hidden = stored(number, at).requires_grad_()
            if block.is_head:
                result = block.logits(hidden[pack.answers])
                gradients[at] = _probe(result.detach().cpu(), pack, generator)
            else:
                result = block.run(hidden, pack.places(device))
            ranges = {name: range_of(name, *block.seen[name]) for name in block.linears}
            squares: dict[str, tuple[Floats, Floats]] = {}
            for name in block.linears:  # Summed as they pass, since together they are gigabytes.
                block.seen.pop(name)[1].register_hook(partial(_sum_squares, squares, name))
            gradients[at] = torch.autograd.grad(result, hidden, gradients[at].to(device))[0].cpu()
            for name, (positions, outputs) in squares.items():
                if block.is_head:
                    positions = np.bincount(pack.answers, positions, len(hidden)).astype(np.float32)
                new = Sensitivity(positions, outputs, ranges[name])
                found[name] = _joined(found[name], new) if at else new
        del block
    return found


def _sum_squares(sums: dict[str, tuple[Floats, Floats]], name: str, gradient: Tensor) -> None:
    squares = gradient.flatten(0, -2).square()
    sums[name] = squares.sum(1).cpu().numpy(), squares.sum(0).cpu().numpy()


def _probe(logits: Tensor, pack: Pack, generator: torch.Generator) -> Tensor:
    """A random direction whose covariance is the answers' Fisher information.

    The first token of an answer counts as much as all that follow it together.
    """
    probabilities = (logits / _TEMPERATURE).softmax(-1)
    noise = torch.randn(logits.shape, generator=generator).sign() * probabilities.sqrt()
    later = np.isin(pack.parents[pack.answers], pack.answers)
    shares = np.where(later, min(1, (~later).sum() / max(later.sum(), 1)), 1).astype(np.float32)
    return (noise - probabilities * noise.sum(-1, keepdim=True)) * torch.from_numpy(shares).sqrt()[:, None]


def _joined(first: Sensitivity, second: Sensitivity) -> Sensitivity:
    positions = np.concatenate([first.positions, second.positions])
    return Sensitivity(positions, first.outputs + second.outputs, first.range | second.range)
