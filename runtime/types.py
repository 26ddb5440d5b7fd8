"""Array aliases, the base of stored settings, and the progress callback."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Floats = NDArray[np.float32]
Picture = NDArray[np.uint8]
"""RGB, height × width × 3. For a model that takes frames in pairs, the encoder's picture has both: × 6."""

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done and the steps in all."""


class Table(Protocol):
    """An embedding table: an array, or anything that gives its rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, ids: Any, /) -> NDArray[np.floating]: ...


def quiet(stage: str, done: int, total: int) -> None:
    """The default `Progress`."""


class Settings(BaseModel):
    """Stored data: frozen, finite, and with no unknown key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
