"""One set of SmoothQuant factors for the layers that read the same values."""

from collections.abc import Mapping

import numpy as np

from deixis.calib.quant.quantize import QuantizationScheme, largest, smoothing
from deixis.calib.stats.ranges import Range
from deixis.models.source import Source
from deixis.runtime.bundle.rotation import mix_blocks
from deixis.runtime.types import Floats

_GROUPS = (("q", "k", "v"), ("gate", "up"))


def readers(name: str) -> tuple[str, ...]:
    """The linear layers that have this one's input, itself included."""
    block, _, part = name.rpartition(".")
    return next((tuple(f"{block}.{each}" for each in group) for group in _GROUPS if part in group), (name,))


class Smoother:
    def __init__(self, source: Source, ranges: Mapping[str, Range]) -> None:
        self._source, self._ranges = source, ranges
        self._found: dict[tuple[tuple[str, ...], int], Floats] = {}

    def __call__(self, name: str, mix: int = 1) -> Floats:
        """For inputs that have gone through a Hadamard matrix of the size `mix`."""
        if (key := (readers(name), mix)) not in self._found:
            matrices = (self._source.tensor(f"{each}.weight") for each in readers(name))
            peaks = [largest(mix_blocks(each, mix) if mix > 1 else each, 0) for each in matrices]
            self._found[key] = smoothing(np.stack(peaks, 1), self._inputs(name, mix))
        return self._found[key]

    def peak(self, name: str, scheme: QuantizationScheme) -> Floats:
        """The largest input that a layer's matrix was seen to meet, once mixed and smoothed."""
        return (self._inputs(name, scheme.mix) / (self(name, scheme.mix) if scheme.smooth else 1)).max()

    def _inputs(self, name: str, mix: int) -> Floats:
        return self._ranges[name].mixed if mix > 1 else self._ranges[name].inputs
