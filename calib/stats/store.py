"""Arrays in the cache. One that is absent or damaged is made again."""

import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deixis import __version__
from deixis.errors import InputError
from deixis.runtime.system.atomic import replacing
from deixis.runtime.system.cache import cache_folder
from deixis.runtime.system.hashing import digest

Arrays = dict[str, NDArray[Any]]
_LAYOUT = 2
"""Raise it whenever the meaning of a stored array changes."""


def place(kind: str, *key: object) -> Path:
    """`key` must name all that the contents depend on, but for the code."""
    return cache_folder() / kind / digest(__version__, _LAYOUT, version("transformers"), *key)[:24]


def recall(path: Path) -> Arrays | None:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def keep(path: Path, arrays: Mapping[str, Any]) -> None:
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        raise InputError(
            f"Can't write in {path.parent}: {error.strerror}. Free some space there, or set XDG_CACHE_HOME."
        ) from error
