"""The llama.cpp runner."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import psutil

from deixis.errors import InputError
from deixis.runtime.backends.gguf.decoder import Decoder
from deixis.runtime.backends.gguf.encoders import Adapter, Projector
from deixis.runtime.backends.gguf.library import VERSION, built_for_gpu, llama
from deixis.runtime.backends.host_runner import HostRunner
from deixis.runtime.backends.onnx.cpu_runner import run_vision
from deixis.runtime.backends.onnx.sessions import cpu_session, cuda_listed, cuda_session
from deixis.runtime.backends.runner import Positions
from deixis.runtime.backends.wide_rows import widened
from deixis.runtime.bundle.files import GGUF_ADAPTER, LLM, MMPROJ, Bundle
from deixis.runtime.system.cache import verified_marker_for
from deixis.runtime.types import Floats, Picture

_MEND = "Build llama-cpp-python for this GPU as in docs/gguf.md, or pass --provider cpu."


class GgufRunner(HostRunner):
    """On a GPU it takes every layer, or fails. `provider` is read from llama.cpp's own log."""

    def __init__(self, bundle: Bundle, provider: str, threads: int | None) -> None:
        super().__init__(bundle.manifest.shape, bundle.embeddings())
        on_gpu = provider != "cpu" and built_for_gpu()
        if provider == "cuda" and not on_gpu:
            raise InputError(f"CUDA was asked for, and this llama.cpp has no GPU. {_MEND}")
        self.on_gpu, self.flavour = on_gpu, "cuda" if on_gpu else "cpu"
        owner, threads = ExitStack(), threads or psutil.cpu_count(logical=False) or 1
        self._close = weakref.finalize(self, owner.close)
        self._decoder = Decoder(bundle.path(LLM), self.shape, on_gpu, threads, owner)
        devices = list(self._decoder.devices)
        self.chunk, self.batch = self._decoder.batching
        self._vision: Callable[[Sequence[Picture]], Sequence[Floats]]
        if MMPROJ in bundle.manifest.files:
            self._vision = projector = Projector(
                bundle, self._decoder.model, on_gpu, threads, self.batch, owner
            )
            devices.append(vision := projector.device)
        else:
            if provider == "cuda" or (on_gpu and cuda_listed()):
                session = cuda_session(bundle.path(bundle.vision_graph("cuda")), threads)
            else:
                session, self.batch = cpu_session(bundle.path(bundle.vision_graph("cpu")), threads), 1
            self._vision = partial(run_vision, session, bundle.manifest.pixels)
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
            build = llama().llama_print_system_info().decode()
            self.verified_marker = verified_marker_for(bundle.digest, self.provider, VERSION, build)

    def _new_cache(self) -> None:
        self._decoder = self._decoder.new_sequence()

    def _clear_cache(self) -> None:
        self._decoder.clear()

    def _run_vision(self, pictures: Sequence[Picture]) -> Sequence[Floats]:
        return self._vision(pictures)

    def _run_adapter(self, joints: Floats) -> Sequence[Floats]:
        return list(widened(self._adapter(joints), self.shape.row_width()))

    def _run_decoder(self, rows: Floats, past: int, positions: Positions, last: bool) -> Floats:
        return self._decoder.step(rows, past, positions, last)
