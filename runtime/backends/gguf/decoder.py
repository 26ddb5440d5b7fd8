"""A language model and its KV cache in llama.cpp."""

import ctypes
import os
import re
from collections import Counter
from contextlib import ExitStack
from copy import copy
from pathlib import Path

import numpy as np

from deixis.devices.memory import Batching
from deixis.errors import CheckError, InputError
from deixis.runtime.backends.gguf.library import llama, logged
from deixis.runtime.backends.runner import Positions
from deixis.runtime.bundle.manifest import Shape
from deixis.runtime.types import Floats


class Decoder:
    """`devices` counts the layers on each, the head among them. `owner` frees what it allocates.

    `batching` follows from the GPU's free memory, as llama.cpp found it.
    """

    def __init__(self, path: Path, shape: Shape, on_gpu: bool, threads: int, owner: ExitStack) -> None:
        self._api, self._shape, self._first_position = (api := llama()), shape, 0
        settings, none = api.llama_model_default_params(), (ctypes.c_void_p * 1)()
        settings.n_gpu_layers, settings.split_mode = -1 if on_gpu else 0, api.LLAMA_SPLIT_MODE_LAYER
        if not on_gpu:
            settings.devices = ctypes.addressof(none)
        with logged() as log:
            self.model = api.llama_model_load_from_file(os.fsencode(path), settings)
        if not self.model:
            raise InputError(f"llama.cpp can't load {path}: {log.reason}. Check it with `deixis plan`.")
        owner.callback(api.llama_model_free, self.model)
        self.devices = Counter(dict(re.findall(r"layer +(\d+) assigned to device (\w+)", log.text)).values())
        free = [int(each) / 1024 for each in re.findall(r"using device .* (\d+) MiB free", log.text)]
        self.batching = shape.batching(min(free)) if free else Batching(shape.chunk, 1)
        self._place = on_gpu, threads, owner
        self._open()

    def new_sequence(self) -> "Decoder":
        other = copy(self)
        other._open()
        return other

    def _open(self) -> None:
        api, shape, (on_gpu, threads, owner) = self._api, self._shape, self._place
        settings, half = api.llama_context_default_params(), shape.cache_dtype == "float16"
        settings.n_ctx = shape.context
        settings.n_batch = settings.n_ubatch = self.batching.chunk
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_outputs_max, settings.offload_kqv, settings.op_offload = 1, on_gpu, on_gpu
        settings.type_k = settings.type_v = api.GGML_TYPE_F16 if half else api.GGML_TYPE_F32
        if not (half and on_gpu):  # Flash attention rounds the keys to fp16, and on a CPU its sums too.
            settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        with logged() as log:
            self._context = api.llama_init_from_model(self.model, settings)
        if not self._context:
            raise InputError(
                f"llama.cpp can't hold {shape.context:,} tokens: {log.reason}. Export a smaller --context."
            )
        owner.callback(api.llama_free, self._context)
        self._memory, self._length = api.llama_get_memory(self._context), 0

    def clear(self) -> None:
        self._api.llama_memory_clear(self._memory, True)

    def step(self, rows: Floats, past: int, positions: Positions, last: bool) -> Floats:
        """The rows go in as one block. Only the `last` chunk runs the head, and waits for a GPU."""
        api, wanted = self._api, np.zeros(len(rows), np.int8)
        wanted[-1] = last
        if self._shape.position_grid:
            if past < self._length:  # Otherwise this chunk may go on with a frame, whose tokens share a time.
                api.llama_memory_seq_rm(self._memory, 0, int(positions[0, 0]) if past else 0, -1)
            positions = np.vstack([positions.T, np.zeros(len(rows))]).astype(np.int32, order="C")
        else:
            first = self._first_position if past else int(positions[0])
            if not np.array_equal(positions, first + past + np.arange(len(rows))):
                raise ValueError("llama.cpp takes only consecutive positions")
            api.llama_memory_seq_rm(self._memory, 0, first + past if past else 0, -1)
            self._first_position = first
        self._length = past + len(rows)
        batch = api.llama_batch(
            n_tokens=len(rows),
            embd=rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            pos=positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)),
            logits=wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
        with logged() as log:
            status = api.llama_decode(self._context, batch)
        if status:
            raise CheckError(f"llama.cpp stopped with status {status}: {log.reason}.")
        if not last:
            return rows
        logits = api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._shape.vocabulary,)).copy()
