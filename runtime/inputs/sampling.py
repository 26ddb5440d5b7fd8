"""Which frames of a clip the model sees."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from deixis.errors import InputError
from deixis.runtime.types import Settings

MAX_FRAMES = 512

Spacing = Literal["ends", "starts", "centres", "middles", "segments", "rounded"]
_END_SLACK = 1.0


class Span(NamedTuple):
    """A part of a clip, in seconds from its first frame."""

    start: float = 0
    end: float = math.inf

    def frames(self, times: Sequence[float], duration: float, name: object) -> range:
        """Those that are on show during it."""
        if self.start >= duration or duration + _END_SLACK < self.end < math.inf:
            raise InputError(
                f"A question is about {self.start:g} to {self.end:g} s of {name}, which lasts "
                f"{duration:.2f} s. Give start and end in seconds, and check that the video is whole."
            )
        first = bisect_right(times, self.start + 1e-6) - 1
        return range(first, max(bisect_left(times, self.end - 1e-6), first + 1))


class SamplingRule(Settings):
    """`ends` includes the first and last frame; `starts` and `centres` take one frame from equal bins.

    `middles` and `segments` are centres too, rounded as in InternVL's training code and in its README.
    `rounded` is `ends` with the nearest frame in place of the one before, as in Qwen3-VL.
    """

    frames: int = Field(default=32, ge=1, le=MAX_FRAMES)
    spacing: Spacing = "ends"

    def with_frames(self, frames: int | None) -> "SamplingRule":
        if frames is not None and not 1 <= frames <= MAX_FRAMES:
            raise InputError(f"--frames must be between 1 and {MAX_FRAMES}, not {frames}.")
        return SamplingRule(frames=frames or self.frames, spacing=self.spacing)

    def indices(self, total: int) -> list[int]:
        """A clip with too few frames gives each one once."""
        if total <= self.frames:
            return list(range(total))
        if self.spacing == "ends":
            return np.linspace(0, total - 1, self.frames, dtype=int).tolist()
        if self.spacing == "rounded":
            return np.linspace(0, total - 1, self.frames).round().astype(int).tolist()
        if self.spacing == "middles":
            edges = np.linspace(0, total, self.frames + 1).astype(int)
            return ((edges[:-1] + edges[1:] - 1) // 2).tolist()
        if self.spacing == "segments":
            length = (total - 1) / self.frames
            return sorted({int(length / 2 + round(length * step)) for step in range(self.frames)})
        offset = total if self.spacing == "centres" else 0
        return [(2 * step * total + offset) // (2 * self.frames) for step in range(self.frames)]
