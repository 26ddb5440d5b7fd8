"""Spare the vision encoder a frame that hasn't changed."""

from collections.abc import Callable
from typing import Any, Generic

import cv2
import numpy as np

from deixis.errors import InputError
from deixis.runtime.inputs.prompt import Tokens
from deixis.runtime.types import Picture

_CELLS, _STRIDE = 32, 23


class Content:
    """A picture as a key that equals that of any equal picture. Only a match reads all of its pixels."""

    def __init__(self, picture: Picture) -> None:
        self.picture, self._hash = picture, hash(picture[::_STRIDE, ::_STRIDE].tobytes())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content) or self._hash != other._hash:
            return False
        return self.picture is other.picture or np.array_equal(self.picture, other.picture)


class Reuser(Generic[Tokens]):
    """Encodes one clip's or stream's pictures in order. With `levels` of 0, only an equal one is spared.

    A picture is compared with the last that was encoded, so a slow drift adds up. Each cell of a grid counts
    alone, so a fingertip that moves is a change, and a camera's noise is not.
    """

    def __init__(self, encode: Callable[[Picture], Tokens], levels: float) -> None:
        self._encode, self._levels = encode, levels
        self._last: tuple[Any, Tokens] | None = None

    def __call__(self, picture: Picture) -> Tokens:
        look = _cells(picture) if self._levels else Content(picture)
        if self._last is None or self._changed(look, self._last[0]):
            self._last = look, self._encode(picture)
        return self._last[1]

    def _changed(self, look: Any, last: Any) -> bool:
        return np.abs(look - last).max() > self._levels if self._levels else look != last


def _cells(picture: Picture) -> np.ndarray:
    frames = np.dsplit(picture.astype(np.int16), picture.shape[2] // 3)
    return np.dstack([cv2.resize(each, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA) for each in frames])


def check_reuse(levels: float) -> None:
    if not 0 <= levels <= 64:
        raise InputError(f"--reuse is in levels of 255, from 0 to 64, not {levels}.")
