"""What every kind of input looks like to the rest of the runtime."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol, runtime_checkable

from deixis.errors import InputError
from deixis.runtime.types import Picture

MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Frame:
    """`time` and `duration` are in seconds, and the clip's first frame is at 0."""

    index: int
    time: float
    duration: float
    convert: Callable[[], Picture]

    @cached_property
    def picture(self) -> Picture:
        """Upright RGB with square pixels. Made on first use, since most frames are never looked at."""
        return self.convert()

    @property
    def size(self) -> tuple[int, int]:
        """The picture's width and height."""
        return self.picture.shape[1], self.picture.shape[0]


class Clip(Protocol):
    path: Path
    expected_frames: int
    """Nearly always right, but only `frames()` tells for sure."""
    timed: bool
    """False when the times are assumed."""

    def frames(self) -> Iterator[Frame]: ...


@runtime_checkable
class Recognisable(Protocol):
    """A clip that can be known again without reading it."""

    def fingerprint(self) -> object:
        """Equal only for clips with the same frames and times. None if that can't be told."""


def check_size(name: object, width: int, height: int, most: int = MAX_PIXELS) -> None:
    if width * height > most:
        raise InputError(
            f"{name} is {width}×{height}, over the limit of {most // 10**6} megapixels. Scale it down."
        )
