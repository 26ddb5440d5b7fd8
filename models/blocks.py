"""The decoder one block at a time, with the LoRA merged, for work that looks inside each linear layer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from deixis.models.source import Source

_PARTS = ("q", "k", "v", "o", "gate", "up", "down")


@dataclass(frozen=True, eq=False)
class Places:
    """Where each row of a packed sequence stands, and which rows it sees."""

    positions: Tensor
    mask: Tensor


class Block:
    """Block `number`. The one after the last is the final norm with the head, and takes any rows alone.

    After `run`, `seen` holds each linear layer's input and output.
    """

    def __init__(self, source: Source, number: int) -> None:
        self._spec = source.architecture.decoder
        self.is_head = number == self._spec.layers
        self._name = name = "decoder" if self.is_head else f"decoder.{number}"
        self.layers = [f"{name}.{part}" for part in (("head",) if self.is_head else _PARTS)]
        norms = [f"{name}.{part}" for part in ("norm", "norm1", "norm2")]
        names = [f"{layer}.{role}" for layer in (*self.layers, *norms) for role in ("weight", "bias")]
        self.tensors = {each: torch.from_numpy(source.tensor(each)) for each in names if source.has(each)}
        self.seen: dict[str, tuple[Tensor, Tensor]] = {}

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self._norm("norm", hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._linear("head", self.final_norm(hidden))

    def run(self, hidden: Tensor, places: Places) -> Tensor:
        normed, size = self._norm("norm1", hidden), self._spec.head_size
        rates = self._spec.rope_theta ** -(torch.arange(0, size, 2) / size)
        angles = (places.positions[:, None] * rates).repeat(1, 2)

        def heads(part: str) -> Tensor:
            return self._linear(part, normed).unflatten(1, (-1, size)).transpose(0, 1)[None]

        def rotate(value: Tensor) -> Tensor:
            first, second = value.chunk(2, -1)
            return value * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        mixed = functional.scaled_dot_product_attention(
            rotate(heads("q")), rotate(heads("k")), heads("v"), places.mask, enable_gqa=True
        )
        hidden = hidden + self._linear("o", mixed[0].transpose(0, 1).flatten(1))
        normed = self._norm("norm2", hidden)
        wide = functional.silu(self._linear("gate", normed)) * self._linear("up", normed)
        return hidden + self._linear("down", wide)

    def _norm(self, part: str, hidden: Tensor) -> Tensor:
        weight = self.tensors[f"{self._name}.{part}.weight"]
        return functional.rms_norm(hidden, weight.shape, weight, self._spec.eps)

    def _linear(self, part: str, inputs: Tensor) -> Tensor:
        name = f"{self._name}.{part}"
        outputs = functional.linear(inputs, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))
        self.seen[name] = inputs, outputs
        return outputs
