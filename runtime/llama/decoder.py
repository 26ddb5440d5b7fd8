"""A language model and its KV cache in llama.cpp."""

import ctypes
import os
import re
from collections import Counter
from contextlib import ExitStack
from copy import copy
from pathlib import Path

import numpy as np

from deixis.errors import CheckError, InputError
from deixis.runtime.llama.library import llama, logged
from deixis.runtime.manifest import Shape
from deixis.runtime.types import Floats


class Decoder:
    """`devices` counts the layers on each, the head among them. `owner` frees what it allocates."""

    def __init__(self, path: Path, shape: Shape, on_gpu: bool, threads: int, owner: ExitStack) -> None:
        self._api, self._shape, self._spoiled = (api := llama()), shape, False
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
        self._place = on_gpu, threads, owner
        self._open()

    def twin(self) -> "Decoder":
        other = copy(self)
        other._open()
        return other

    def _open(self) -> None:
        api, shape, (on_gpu, threads, owner) = self._api, self._shape, self._place
        settings, half = api.llama_context_default_params(), shape.cache_dtype == "float16"
        settings.n_ctx, settings.n_batch, settings.n_ubatch = shape.context, shape.chunk, shape.chunk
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
        self._memory, self._batch = (
            api.llama_get_memory(self._context),
            api.llama_batch_ext_init(self._context),
        )
        owner.callback(api.llama_batch_ext_free, self._batch)

    def step(self, embeddings: Floats, past: int) -> Floats:
        api, batch = self._api, self._batch
        if self._spoiled and not past:  # A NaN in the cache gets through the mask, even once removed.
            api.llama_memory_clear(self._memory, True)
            self._spoiled = False
        api.llama_memory_seq_rm(self._memory, 0, past, -1)
        api.llama_batch_ext_clear(batch)
        for position, row in enumerate(embeddings, past):
            data = row.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            entry = api.llama_batch_ext_add_embd(batch, 0, api.llama_embd(data, 1, len(row)))
            api.llama_batch_ext_set_pos(batch, entry, ctypes.byref(ctypes.c_int32(position)))
        api.llama_batch_ext_set_output_logits(batch, entry, True)
        with logged() as log:
            status = api.llama_process(self._context, api.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status or entry != len(embeddings) - 1:
            raise CheckError(f"llama.cpp stopped with status {status}: {log.reason}.")
        shape = (1, self._shape.vocabulary)
        logits = np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), shape).copy()
        self._spoiled |= not np.isfinite(logits).all()
        return logits
