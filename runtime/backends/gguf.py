"""The llama.cpp runner."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack

import psutil

from deixis.errors import InputError
from deixis.runtime.backends.onnx import vision_session
from deixis.runtime.backends.runner import Runner
from deixis.runtime.backends.sessions import cuda_listed
from deixis.runtime.bundle import GGUF_ADAPTER, LLM, MMPROJ, Bundle, digest
from deixis.runtime.cache import cache_folder
from deixis.runtime.llama.decoder import Decoder
from deixis.runtime.llama.encoders import Adapter, Projector
from deixis.runtime.llama.library import VERSION, built_for_gpu, llama
from deixis.runtime.types import Floats

_MEND = "Build llama-cpp-python for this GPU as in docs/gguf.md, or pass --provider cpu."


class GgufRunner(Runner):
    """On a GPU it takes every layer, or fails. `provider` is read from llama.cpp's own log."""

    def __init__(self, bundle: Bundle, provider: str, threads: int | None) -> None:
        super().__init__(bundle.manifest.shape)
        on_gpu = provider != "cpu" and built_for_gpu()
        if provider == "cuda" and not on_gpu:
            raise InputError(f"CUDA was asked for, and this llama.cpp has no GPU. {_MEND}")
        owner, threads = ExitStack(), threads or psutil.cpu_count(logical=False) or 1
        self._close = weakref.finalize(self, owner.close)
        self._decoder = Decoder(bundle.path(LLM), self.shape, on_gpu, threads, owner)
        devices = list(self._decoder.devices)
        self._vision: Callable[[Floats], Floats]
        if MMPROJ in bundle.manifest.files:
            self._vision = projector = Projector(bundle, self._decoder.model, on_gpu, threads, owner)
            devices.append(vision := projector.device)
        else:
            session = vision_session(bundle, provider == "cuda" or (on_gpu and cuda_listed()), threads)
            self._vision = lambda pixels: session.run(None, {"pixels": pixels})[0]
            vision = f"ONNX Runtime's {session.get_providers()[0]}"
        layers = ", ".join(f"{count} layers on {device}" for device, count in self._decoder.devices.items())
        self.provider = f"llama.cpp ({layers}; vision on {vision})"
        wanted = "CUDA" if provider == "cuda" else ""
        if on_gpu and not (
            self._decoder.devices and all(d != "CPU" and d.startswith(wanted) for d in devices)
        ):
            raise InputError(f"The GPU was to run all of it, and it loaded as {self.provider}. {_MEND}")
        if bundle.manifest.hands.adapter:
            self._adapter = Adapter(bundle.path(GGUF_ADAPTER))
        if on_gpu:
            key = digest(bundle.digest, self.provider, VERSION, llama().llama_print_system_info().decode())
            self.proof = cache_folder() / "engines" / f"{key[:24]}.passed"
            self.proof.parent.mkdir(parents=True, exist_ok=True)

    def _new_cache(self) -> None:
        self._decoder = self._decoder.twin()

    def _encode_frame(self, pixels: Floats) -> Floats:
        return self._vision(pixels)

    def _encode_hand(self, joints: Floats) -> Floats:
        return self._adapter(joints)

    def _step(self, embeddings: Floats, past: int) -> Floats:
        return self._decoder.step(embeddings, past)
