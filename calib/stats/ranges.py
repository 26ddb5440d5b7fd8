"""How large the values around each linear layer and each norm get."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from deixis.calib.quant.mixing import mixed, mixing_block
from deixis.models.reference.model import Reference
from deixis.runtime.types import Floats

HALF_LIMIT = 65504 / 4
"""fp16's largest value, less headroom for inputs that the probes don't cover."""
_STORED = "range."


@dataclass(frozen=True, eq=False)
class Range:
    inputs: Floats
    """The largest magnitude seen in each input channel."""
    mixed: Floats
    """The same after the layer's Hadamard matrix, if it may have one."""
    output: float

    @property
    def fits_half(self) -> bool:
        return max(float(self.inputs.max()), self.output) <= HALF_LIMIT

    def __or__(self, other: "Range") -> "Range":
        inputs, after = np.maximum(self.inputs, other.inputs), np.maximum(self.mixed, other.mixed)
        return Range(inputs, after, max(self.output, other.output))


def range_of(name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> Range:
    rows = inputs.detach().flatten(0, -2)
    block, plain = mixing_block(name, outputs.shape[-1], rows.shape[1]), _peaks(rows)
    after = _peaks(mixed(rows, block)) if block > 1 else plain
    return Range(plain, after, float(_peaks(outputs.detach().flatten(0, -2)).max()))


def _peaks(rows: torch.Tensor) -> Floats:
    return torch.maximum(rows.amax(0), -rows.amin(0)).cpu().numpy()


def range_arrays(ranges: Mapping[str, Range]) -> dict[str, Floats]:
    return {
        f"{_STORED}{name}": np.concatenate([each.inputs, each.mixed, [each.output]], dtype=np.float32)
        for name, each in ranges.items()
    }


def ranges_from(arrays: Mapping[str, Floats]) -> dict[str, Range]:
    stored = {key.removeprefix(_STORED): each for key, each in arrays.items() if key.startswith(_STORED)}
    return {
        name: Range(each[: len(each) // 2], each[len(each) // 2 : -1], float(each[-1]))
        for name, each in stored.items()
    }


@contextmanager
def recording(reference: Reference, layers: Sequence[str]) -> Iterator[dict[str, Range]]:
    """Yields a dict that fills as the reference runs."""
    ranges: dict[str, Range] = {}

    def record(name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...], result: torch.Tensor) -> None:
        found = range_of(name, args[0], result)
        ranges[name] = found | ranges.get(name, found)

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(reference.layer(name).register_forward_hook(partial(record, name)))
        yield ranges
