"""From an upright RGB frame to the vision encoder's input."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt

from deixis.runtime.types import Floats, Picture, Settings

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic"]
_Item = TypeVar("_Item")


class PixelRule(Settings):
    """Scale to `longest_edge` if there is one, stretch to a width of `size`, and normalise."""

    size: PositiveInt
    height: PositiveInt | None = None
    """If it is not `size` too."""
    group: PositiveInt = 1
    """The frames that go through the vision encoder as one picture."""
    longest_edge: int | None = Field(default=None, gt=0, le=4096)
    filter: Filter
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the encoder's picture."""
        return self.height or self.size, self.size, 3 * self.group

    def grouped(self, frames: Sequence[Picture]) -> list[Picture]:
        """The encoder's pictures, from resized frames. The last frame is repeated to fill its group."""
        if self.group == 1:
            return list(frames)
        filled = [*frames, *list(frames[-1:]) * (-len(frames) % self.group)]
        return [np.concatenate(each, axis=2) for each in in_groups(filled, self.group)]

    def resize(self, picture: Picture) -> Picture:
        image = Image.fromarray(picture)
        resample = Image.Resampling[self.filter.upper()]
        if self.longest_edge is not None:
            image = image.resize(_fit(image.width, image.height, self.longest_edge), resample)
        return np.asarray(image.resize(self.shape[1::-1], resample))

    def normalise(self, resized: Picture) -> Floats:
        """Channels first."""
        mean, std = (np.array(each * (resized.shape[2] // 3), np.float32) for each in (self.mean, self.std))
        scaled = (resized.astype(np.float32) / np.float32(255) - mean) / std
        return np.ascontiguousarray(scaled.transpose(2, 0, 1))


def in_groups(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    """The last one may be short."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def _fit(width: int, height: int, longest: int) -> tuple[int, int]:
    """The short edge is truncated, then made even. The order of operations decides the rounding."""
    aspect = width / height
    short = int(longest / aspect) if width >= height else int(longest * aspect)
    short = max(short + short % 2, 1)
    return (longest, short) if width >= height else (short, longest)
