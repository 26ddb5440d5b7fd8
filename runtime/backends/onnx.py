"""The ONNX Runtime runner, for the CPU and CUDA providers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime as ort

from deixis.errors import InputError, first_line
from deixis.runtime.backends.runner import Interrupted, Runner, cache_names, causal_mask
from deixis.runtime.backends.sessions import CPU, CUDA, cpu_session, cuda_listed, cuda_session
from deixis.runtime.bundle import ADAPTER, DECODER, VISION, VISION_CPU, Bundle
from deixis.runtime.hands.hand import JOINTS
from deixis.runtime.types import Floats

_FATAL = 4


class OnnxRunner(Runner):
    """The KV cache is allocated once, on the provider's device.

    It is sequence-major, so the past is a prefix of each buffer, and the graph writes its new rows
    straight after that prefix. Nothing of it is copied to the host.
    """

    def __init__(self, bundle: Bundle, provider: str, threads: int | None) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.shape)
        on_gpu = provider == "cuda" or (provider == "auto" and cuda_listed())
        self.provider, self._device = (CUDA, "cuda") if on_gpu else (CPU, "cpu")
        self._dtype = np.dtype(self.shape.cache_dtype)
        self._row = (self.shape.kv_heads, self.shape.head_size)
        self._names = cache_names(self.shape.layers)

        def load(name: str, sample: dict[str, Any]) -> ort.InferenceSession:
            path = bundle.path(name)
            return cuda_session(path, threads, sample) if on_gpu else cpu_session(path, threads)

        self._vision = vision_session(bundle, on_gpu, threads)
        if manifest.hands.adapter:
            self._adapter = load(ADAPTER, {"joints": np.zeros((1, JOINTS, 3), np.float32)})
        past = {name: np.zeros((1, *self._row), self._dtype) for name, _ in self._names}
        self._decoder = load(DECODER, {**past, **step_inputs(np.zeros((2, self.shape.width), np.float32), 1)})
        self._running = ort.RunOptions()
        self._running.log_severity_level = _FATAL  # An interruption is no error to print.
        self._new_cache()

    def interrupt(self, on: bool) -> None:
        self._running.terminate = on

    @contextmanager
    def _interruptible(self) -> Iterator[ort.RunOptions]:
        try:
            yield self._running
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            if self._running.terminate:
                raise Interrupted from error
            raise

    def _new_cache(self) -> None:
        try:
            rows = (self.shape.context, *self._row)
            allocate = ort.OrtValue.ortvalue_from_shape_and_type
            self._cache = [allocate(rows, self._dtype.type, self._device, 0) for _ in self._names]
        except RuntimeError as error:
            raise InputError(
                f"There is no room for a KV cache of {self.shape.context:,} tokens ({first_line(error)}). "
                "Export with a smaller --context."
            ) from error

    def _encode_frame(self, pixels: Floats) -> Floats:
        with self._interruptible() as options:
            return self._vision.run(None, {"pixels": pixels}, options)[0]

    def _encode_hand(self, joints: Floats) -> Floats:
        return self._adapter.run(None, {"joints": joints})[0]

    def _step(self, embeddings: Floats, past: int) -> Floats:
        binding = self._decoder.io_binding()
        inputs = step_inputs(embeddings, past)
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits", "cpu")
        place = (self._device, 0, self._dtype.type)
        offset = past * self._row[0] * self._row[1] * self._dtype.itemsize
        for (past_name, new_name), buffer in zip(self._names, self._cache, strict=True):
            binding.bind_input(past_name, *place, (past, *self._row), buffer.data_ptr())
            binding.bind_output(new_name, *place, (len(embeddings), *self._row), buffer.data_ptr() + offset)
        binding.synchronize_inputs()
        with self._interruptible() as options:
            self._decoder.run_with_iobinding(binding, options)
        return binding.get_outputs()[0].numpy().copy()


def vision_session(bundle: Bundle, on_gpu: bool, threads: int | None) -> ort.InferenceSession:
    if on_gpu:
        size = bundle.manifest.pixels.size
        return cuda_session(
            bundle.path(VISION), threads, {"pixels": np.zeros((1, 3, size, size), np.float32)}
        )
    return cpu_session(bundle.path(VISION_CPU if VISION_CPU in bundle.manifest.files else VISION), threads)


def step_inputs(embeddings: Floats, past: int) -> dict[str, Any]:
    new = len(embeddings)
    positions = np.arange(past, past + new, dtype=np.int32)
    return {"embeddings": embeddings, "positions": positions, "mask": causal_mask(past, new)}
