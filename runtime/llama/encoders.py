"""A GGUF bundle's vision encoder, in llama.cpp's mtmd, and its keypoint adapter."""

import ctypes
import math
import os
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from deixis.errors import CheckError, InputError
from deixis.runtime.bundle import MMPROJ, Bundle
from deixis.runtime.llama.library import extra, logged
from deixis.runtime.types import Floats

ADAPTER_KEYS = ("keypoint.by_axis", "keypoint.norm_eps", "keypoint.gelu")


class Projector:
    """Pictures come at the model's own size, so mtmd resizes nothing. It encodes one tile: the whole."""

    def __init__(self, bundle: Bundle, model: int, on_gpu: bool, threads: int, owner: ExitStack) -> None:
        self._api, self._manifest = (api := extra("llama_cpp.mtmd_cpp")), bundle.manifest
        settings = api.mtmd_context_params_default()
        settings.use_gpu, settings.n_threads, settings.print_timings = on_gpu, threads, False
        settings.warmup = on_gpu  # That is when it finds out whether the GPU has flash attention.
        with logged() as log:
            self._context = api.mtmd_init_from_file(os.fsencode(bundle.path(MMPROJ)), model, settings)
        if not self._context:
            raise InputError(f"llama.cpp can't load {bundle.path(MMPROJ)}: {log.reason}.")
        owner.callback(api.mtmd_free, self._context)
        self.device = next(iter(re.findall(r"using (\w+) backend", log.text)), "CPU")

    def __call__(self, pixels: Floats) -> Floats:
        api, rule, shape = self._api, self._manifest.pixels, self._manifest.shape
        levels = (pixels[0].transpose(1, 2, 0) * np.array(rule.std) + np.array(rule.mean)) * 255
        picture = np.ascontiguousarray(np.rint(levels).clip(0, 255), np.uint8)
        marker = api.mtmd_default_marker()
        with ExitStack() as owner, logged() as log:
            data = picture.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
            owner.callback(api.mtmd_bitmap_free, bitmap := api.mtmd_bitmap_init(rule.size, rule.size, data))
            owner.callback(api.mtmd_input_chunks_free, chunks := api.mtmd_input_chunks_init())
            text, bitmaps = api.mtmd_input_text(marker, len(marker)), (ctypes.c_void_p * 1)(bitmap)
            api.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1)
            every = (api.mtmd_input_chunks_get(chunks, n) for n in range(api.mtmd_input_chunks_size(chunks)))
            whole = next((c for c in every if api.mtmd_input_chunk_get_tokens_image(c)), None)
            sound = whole and api.mtmd_input_chunk_get_n_tokens(whole) == shape.tokens_per_frame
            if not sound or api.mtmd_encode_chunk(self._context, whole):
                raise CheckError(f"llama.cpp didn't encode the frame as one tile: {log.reason}.")
            tokens = api.mtmd_get_output_embd(self._context)
            return np.ctypeslib.as_array(tokens, (shape.tokens_per_frame, shape.width)).copy()


class Adapter:
    """In numpy, since llama.cpp has no place for it."""

    def __init__(self, path: Path) -> None:
        file = extra("gguf").GGUFReader(path)
        self._tensors = {tensor.name: np.array(tensor.data) for tensor in file.tensors}
        self._by_axis, self._eps, self._gelu = (file.fields[key].contents() for key in ADAPTER_KEYS)

    def __call__(self, joints: Floats) -> Floats:
        t, x = self._tensors, (joints[0].T if self._by_axis else joints[0]).reshape(-1).astype(np.float64)
        x = (x - x.mean()) / np.sqrt(x.var() + self._eps) * t["norm.weight"] + t["norm.bias"]
        x = t["fc1.weight"] @ x + t["fc1.bias"]
        if self._gelu == "tanh":
            gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        else:
            gate = np.array([math.erf(each / math.sqrt(2)) for each in x])
        return (t["fc2.weight"] @ (x * (1 + gate) / 2).astype(np.float32) + t["fc2.bias"])[None]
