"""The same model with a rotated decoder: one pass over its weights, before any backend sees them.

Each RMSNorm's weight is folded into the layers that read it. A norm with no weight commutes with a rotation,
so the layers that write to the stream take the rotation, and those that read it take its inverse.
"""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from functools import partial

import numpy as np
import torch

from deixis.models.checkpoint.lora import Lora
from deixis.models.source import Source
from deixis.runtime.bundle.rotation import Rotation, block_of, mix_blocks
from deixis.runtime.types import Floats

_NORM_OF = {"q": "norm1", "k": "norm1", "v": "norm1", "gate": "norm2", "up": "norm2", "head": "norm"}
_SLICE = 512
"""The rows that are changed at a time, so that a matrix of gigabytes needs no working copies."""

_Change = Callable[[Floats], Floats]
"""Of vectors along the last axis."""


def why_not_rotated(source: Source) -> str | None:
    if source.architecture.vision.pooling == "max":
        return "it takes the largest of several visual tokens in each channel, which a rotation would change"
    return None


def rotated(source: Source, rotation: Rotation | None) -> Source:
    return source if rotation is None else RotatedSource(source, rotation)


class RotatedSource(Source):
    """Its tensors are rotated as they are read, with every LoRA merged. A tied head is no longer tied."""

    def __init__(self, plain: Source, rotation: Rotation) -> None:
        vars(self).update(vars(plain))
        self._plain, self._rotation, self.loras = plain, rotation, []
        self.base = {path: copy(stored) for path, stored in plain.base.items()}
        names = [f"{layer}.{role}" for layer in self.architecture.modules for role in ("weight", "bias")]
        self._names = {self.architecture.path(name): name for name in (*names, "newline")}
        if plain.keypoint_adapter is not None:
            self.keypoint_adapter = deepcopy(plain.keypoint_adapter)
            for tensor in self.keypoint_adapter.fc2.parameters():
                _change_rows(tensor.numpy().T, rotation.apply)

    def merged(self, path: str, loras: Sequence[Lora], into: torch.Tensor | None = None) -> torch.Tensor:
        tensor = self._plain.merged(path, self._plain.loras, into)
        name, values = self._names.get(path, ""), tensor.numpy()
        for change in self._on_last_axis(name):
            _change_rows(values, change)
        for change in self._on_outputs(name):
            _change_rows(values.T, change)
        return tensor

    def _on_last_axis(self, name: str) -> list[_Change]:
        """That is the inputs of a matrix, and the stream in the embedding table."""
        layer, _, role = name.rpartition(".")
        block, _, part = layer.rpartition(".")
        if name in ("newline", "decoder.embed.weight"):
            return [self._rotation.apply]
        if not layer.startswith("decoder.") or role != "weight":
            return []
        if part in _NORM_OF.values():
            return [np.ones_like]
        if part in _NORM_OF:
            norm = self._plain.tensor(f"{block}.{_NORM_OF[part]}.weight")
            return [partial(np.multiply, norm), self._rotation.apply]
        return [self._within_heads] if part == "o" else []

    def _on_outputs(self, name: str) -> list[_Change]:
        layer = name.rpartition(".")[0]
        tower, part = layer.partition(".")[0], layer.rpartition(".")[2]
        if (tower, part) == ("decoder", "v"):
            return [self._within_heads]
        writers = {"decoder": ("o", "down"), "projector": ("projector", "fc2")}
        return [self._rotation.apply] if part in writers.get(tower, ()) else []

    def _within_heads(self, rows: Floats) -> Floats:
        return mix_blocks(rows, block_of(self.architecture.decoder.head_size))


def _change_rows(values: Floats, change: _Change) -> None:
    """In place."""
    rows = np.atleast_2d(values)
    for start in range(0, len(rows), _SLICE):
        rows[start : start + _SLICE] = change(np.ascontiguousarray(rows[start : start + _SLICE]))
