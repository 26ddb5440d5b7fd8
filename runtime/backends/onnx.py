"""The ONNX Runtime runner, for the CPU and CUDA providers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime as ort

from deixis.runtime.backends.onnx_decoder import CachedDecoder, place_inputs
from deixis.runtime.backends.runner import Interrupted, Runner, cache_names
from deixis.runtime.backends.sessions import CPU, CUDA, cpu_session, cuda_listed, cuda_session
from deixis.runtime.bundle import ADAPTER, DECODER, DECODER_CPU, VISION, VISION_CPU, Bundle
from deixis.runtime.hands.hand import JOINTS
from deixis.runtime.types import Floats

_FATAL = 4


class OnnxRunner(Runner):
    def __init__(self, bundle: Bundle, provider: str, threads: int | None) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.shape)
        on_gpu = provider == "cuda" or (provider == "auto" and cuda_listed())
        self.provider, self._device = (CUDA, "cuda") if on_gpu else (CPU, "cpu")
        self._names, self._fused = (
            cache_names(self.shape.layers),
            not on_gpu and DECODER_CPU in manifest.files,
        )

        def load(name: str, sample: dict[str, Any]) -> ort.InferenceSession:
            path = bundle.path(name)
            return cuda_session(path, threads, sample) if on_gpu else cpu_session(path, threads)

        self._vision = vision_session(bundle, on_gpu, threads)
        if manifest.hands.adapter:
            self._adapter = load(ADAPTER, {"joints": np.zeros((1, JOINTS, 3), np.float32)})
        row = np.zeros((1, self.shape.kv_heads, self.shape.head_size), self.shape.cache_dtype)
        sample = {"embeddings": np.zeros((2, self.shape.width), np.float32), **place_inputs(1, 2, False)}
        sample |= {name: row for name, _ in self._names}
        self._session = load(DECODER_CPU if self._fused else DECODER, sample)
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
        self._decoder = CachedDecoder(self._session, self.shape, self._names, self._fused, self._device)

    def _encode_frame(self, pixels: Floats) -> Floats:
        with self._interruptible() as options:
            return self._vision.run(None, {"pixels": pixels}, options)[0]

    def _encode_hand(self, joints: Floats) -> Floats:
        return self._adapter.run(None, {"joints": joints})[0]

    def _step(self, embeddings: Floats, past: int) -> Floats:
        with self._interruptible() as options:
            return self._decoder.step(embeddings, past, options)


def vision_session(bundle: Bundle, on_gpu: bool, threads: int | None) -> ort.InferenceSession:
    if on_gpu:
        size = bundle.manifest.pixels.size
        return cuda_session(
            bundle.path(VISION), threads, {"pixels": np.zeros((1, 3, size, size), np.float32)}
        )
    return cpu_session(bundle.path(VISION_CPU if VISION_CPU in bundle.manifest.files else VISION), threads)
