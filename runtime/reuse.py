"""Spare the vision encoder a frame that hasn't changed."""

from collections.abc import Callable

import cv2
import numpy as np

from deixis.errors import InputError
from deixis.runtime.types import Floats, Picture

_CELLS = 32


class Reuser:
    """Encodes one clip's or stream's pictures in order. With `levels` of 0, only an equal one is spared.

    A picture is compared with the last that was encoded, so a slow drift adds up. Each cell of a grid counts
    alone, so a fingertip that moves is a change, and a camera's noise is not.
    """

    def __init__(self, encode: Callable[[Picture], Floats], levels: float) -> None:
        self._encode, self._levels = encode, levels
        self._last: tuple[np.ndarray, Floats] | None = None

    def __call__(self, picture: Picture) -> Floats:
        look: np.ndarray = picture.astype(np.int16)
        if self._levels:
            look = cv2.resize(look, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
        if self._last is None or np.abs(look - self._last[0]).max() > self._levels:
            self._last = look, self._encode(picture)
        return self._last[1]


def check_reuse(levels: float) -> None:
    if not 0 <= levels <= 64:
        raise InputError(f"--reuse is in levels of 255, from 0 to 64, not {levels}.")
