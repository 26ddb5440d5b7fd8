"""Which frames of a clip the model sees."""

from typing import Literal

import numpy as np
from pydantic import Field

from deixis.errors import InputError
from deixis.runtime.types import Settings

MAX_FRAMES = 512

Spacing = Literal["ends", "starts", "centres", "middles", "segments"]


class SamplingRule(Settings):
    """`ends` includes the first and last frame; `starts` and `centres` take one frame from equal bins.

    `middles` and `segments` are centres too, rounded as in InternVL's training code and in its README.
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
        if self.spacing == "middles":
            edges = np.linspace(0, total, self.frames + 1).astype(int)
            return ((edges[:-1] + edges[1:] - 1) // 2).tolist()
        if self.spacing == "segments":
            length = (total - 1) / self.frames
            return sorted({int(length / 2 + round(length * step)) for step in range(self.frames)})
        offset = total if self.spacing == "centres" else 0
        return [(2 * step * total + offset) // (2 * self.frames) for step in range(self.frames)]
