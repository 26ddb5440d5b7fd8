"""Write a GGUF file a tensor at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deixis.runtime.llama.library import extra
from deixis.runtime.types import Floats


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    half: bool
    read: Callable[[], Floats]


@contextmanager
def gguf_file(path: Path, architecture: str, entries: Mapping[str, Entry]) -> Iterator[Any]:
    """Yields the `gguf` package's writer, for the keys. The tensors are read and written after the block."""
    writer = extra("gguf").GGUFWriter(path, architecture)
    yield writer
    types = {name: np.dtype(np.float16 if entry.half else np.float32) for name, entry in entries.items()}
    for name, entry in entries.items():
        writer.add_tensor_info(name, entry.shape, types[name], math.prod(entry.shape) * types[name].itemsize)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,) = writer.fout
        for name, entry in entries.items():  # The package's own call would hide the errno of a full disk.
            writer.write_padding(file, file.tell())
            file.write(np.ascontiguousarray(entry.read(), types[name]).data)
        writer.write_padding(file, file.tell())
    finally:
        writer.close()
