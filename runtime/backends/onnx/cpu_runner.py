"""The runner for ONNX Runtime on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deixis.runtime.backends.graph_inputs import vision_input
from deixis.runtime.backends.host_runner import HostRunner
from deixis.runtime.backends.onnx.decoder import CachedDecoder
from deixis.runtime.backends.onnx.sessions import CPU, Session, cpu_session, onnx_runtime
from deixis.runtime.backends.runner import Interrupted, Positions
from deixis.runtime.bundle.files import ADAPTER, HEAD, VISION, Bundle, Flavour
from deixis.runtime.bundle.manifest import CPU_CHUNK
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.types import Floats, Picture

_FATAL = 4
_WIDENED_BYTES = 1 << 30
"""The largest bundle whose portable graphs get their weights widened as they load."""


class OnnxRunner(HostRunner):
    """It runs the CPU's own graphs. The export's self-check names each other `flavour` in turn."""

    provider = CPU

    def __init__(self, bundle: Bundle, threads: int | None, flavour: Flavour = "cpu") -> None:
        manifest = bundle.manifest
        super().__init__(manifest.shape, bundle.embeddings())
        self.chunk, self.batch, self._pixels = min(self.chunk, CPU_CHUNK), 1, manifest.pixels

        self.flavour = flavour
        self._portable = bundle.vision_graph(flavour) == VISION
        self._widen = self._portable and bundle.bytes <= _WIDENED_BYTES
        self._vision = cpu_session(bundle.path(bundle.vision_graph(flavour)), threads, self._widen)
        if manifest.hands.adapter:
            self._adapter = cpu_session(bundle.path(ADAPTER), threads)
        self._load_decoder(bundle, flavour, threads)
        self._running = onnx_runtime().RunOptions()
        self._running.log_severity_level = _FATAL  # An interruption is no error to print.
        self._new_cache()

    def _load_decoder(self, bundle: Bundle, flavour: Flavour, threads: int | None) -> None:
        def load(name: str) -> Session:
            return cpu_session(bundle.path(name), threads, self._widen)

        self._sessions = [load(name) for name in bundle.decoder_graphs(flavour)]
        self._head = load(HEAD) if HEAD in bundle.manifest.files else None

    def interrupt(self, on: bool) -> None:
        self._running.terminate = on

    @contextmanager
    def _interruptible(self) -> Iterator[Any]:
        try:
            yield self._running
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            if self._running.terminate:
                raise Interrupted from error
            raise

    def _new_cache(self) -> None:
        self._parts = [CachedDecoder(session, self.shape) for session in self._sessions]

    def _run_vision(self, pictures: Sequence[Picture]) -> Sequence[Floats]:
        with self._interruptible() as options:
            return run_vision(self._vision, self._pixels, pictures, options)

    def _run_adapter(self, joints: Floats) -> Sequence[Floats]:
        return [self._adapter.run(None, {"joints": hand[None]})[0][0] for hand in joints]

    def _run_decoder(self, rows: Floats, past: int, positions: Positions, last: bool) -> Floats:
        with self._interruptible() as options:
            for part in self._parts:
                (rows,) = part.step({"embeddings": rows}, past, positions, options).values()
            return self._head.run(None, {"embeddings": rows}, options)[0] if last and self._head else rows


def run_vision(
    session: Session, rule: PixelRule, pictures: Sequence[Picture], options: Any = None
) -> list[Floats]:
    """Each picture's tokens, from one run."""
    declared = [each.name for each in session.get_inputs()]
    names, entries = zip(*(vision_input(declared, rule, picture) for picture in pictures), strict=True)
    tokens = session.run(None, {names[0]: np.stack(entries)}, options)[0]
    return list(tokens.reshape(len(pictures), -1, tokens.shape[-1]))
