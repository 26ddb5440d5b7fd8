"""The base of the runners that keep every token on the GPU."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deixis.devices.gpu import Driver
from deixis.devices.memory import HAND_BATCH, STAGING
from deixis.runtime.backends.gpu.kv_cache import KvCache
from deixis.runtime.backends.gpu.program import Binding, Program, Tensor
from deixis.runtime.backends.gpu.stream import Stream
from deixis.runtime.backends.graph_inputs import padded, step_inputs, vision_input
from deixis.runtime.backends.runner import KEYPOINT_ADAPTER, VISION_ENCODER, Positions, Runner
from deixis.runtime.backends.segments import Embeddings, Piece, Span
from deixis.runtime.bundle.files import Bundle
from deixis.runtime.types import Floats, Picture


@dataclass(frozen=True)
class Programs:
    """A bundle's graphs on a GPU. With no `head`, the last part of the `decoder` gives the logits."""

    vision: Program
    adapter: Program | None
    decoder: Sequence[Program]
    head: Program | None


class GpuRunner(Runner):
    """It queues a whole prompt on one stream, and waits only for the logits.

    The host sends pictures, joints and the text's rows. The GPU's own copies put those rows, the frames'
    and the hands' in order. A subclass loads the programs on `_stream`, and passes them to `_start`.
    """

    on_gpu = True

    def __init__(self, bundle: Bundle, driver: Driver) -> None:
        super().__init__(bundle.manifest.shape, bundle.embeddings())
        self._pixels, self._row_bytes = bundle.manifest.pixels, 4 * self.shape.row_width()
        self._stream = Stream(driver, STAGING)
        self._close = weakref.finalize(self, self._stream.close)

    def _start(self, programs: Programs) -> None:
        self._programs = programs
        self._declared = {name: each for part in programs.decoder for name, each in part.tensors.items()}
        self._buffers: dict[str, int] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._cache: KvCache = KvCache(self._stream, self._declared, self.shape, self.chunk, None)

    def close(self) -> None:
        self._close()

    def wait(self) -> None:
        self._stream.enter()
        self._stream.wait()

    def _new_cache(self) -> None:
        self._stream.enter()
        self._cache = KvCache(self._stream, self._declared, self.shape, self.chunk, self._cache)

    def _clear_cache(self) -> None:
        self._cache.clear()

    def _encode_frames(self, pictures: Sequence[Picture]) -> list[Embeddings]:
        self._stream.enter()
        program = self._programs.vision
        for number, picture in enumerate(pictures):
            name, entry = vision_input(program.tensors, self._pixels, picture)
            address = self._buffer(name, self.batch * entry.nbytes)
            self._stream.upload(address + number * entry.nbytes, entry)
        inputs = {name: Tensor(address, (len(pictures), *entry.shape))}
        return self._encode(
            program, inputs, "tokens", self.batch, self.shape.tokens_per_frame, VISION_ENCODER
        )

    def _encode_hands(self, joints: Floats) -> list[Embeddings]:
        if (program := self._programs.adapter) is None:
            raise ValueError("this model has no keypoint adapter")
        self._stream.enter()
        most, tokens = 1 if program.tensors["joints"].shape[0] == 1 else HAND_BATCH, []
        address = self._buffer("joints", most * joints[0].nbytes)
        for start in range(0, len(joints), most):
            self._stream.upload(address, batch := joints[start : start + most])
            inputs = {"joints": Tensor(address, batch.shape)}
            tokens += self._encode(program, inputs, "token", most, 1, KEYPOINT_ADAPTER)
        return tokens

    def _encode(
        self, program: Program, inputs: Mapping[str, Tensor], output: str, most: int, rows: int, origin: str
    ) -> list[Embeddings]:
        """Runs an encoder on a batch of up to `most`, and gives each result's `rows` a place of their own."""
        (batch,), size = {each.shape[0] for each in inputs.values()}, rows * self._row_bytes
        shape = tuple(batch if each < 0 else each for each in program.tensors[output].shape)
        results = Tensor(self._buffer(output, most * size), shape)
        program.enqueue({**inputs, output: results})
        handles = [self._new_handle(rows, origin) for _ in range(batch)]
        for number, handle in enumerate(handles):
            self._stream.copy(results.address + number * size, handle.rows, size)
        return handles

    def _step(self, pieces: Sequence[Piece], past: int, positions: Positions, last: bool) -> None:
        self._stream.enter()
        new, programs = len(positions), self._programs
        source, target = (self._buffer(name, self.chunk * self._row_bytes) for name in ("rows", "hidden"))
        self._interleave(pieces, source)
        logits = Tensor(self._buffer("logits", 4 * self.shape.vocabulary), (1, self.shape.vocabulary))
        shared = {**self._place_tokens(past, positions), **self._cache.bindings(past, new), "logits": logits}
        for part in programs.decoder:
            rows = Tensor(source, (new, part.tensors["embeddings"].shape[1]))
            width = part.tensors["hidden"].shape[1] if "hidden" in part.tensors else 0
            hidden = Tensor(target, (1 if part is programs.decoder[-1] else new, width))
            part.enqueue({**shared, "embeddings": rows, "hidden": hidden})
            source, target = target, source
        self._cache.commit(past, new)
        if last and programs.head is not None:
            programs.head.enqueue({"embeddings": hidden, "logits": logits})

    def _interleave(self, pieces: Sequence[Piece], address: int) -> None:
        for piece in pieces:
            if isinstance(piece, Span):
                size = (piece.stop - piece.start) * self._row_bytes
                self._stream.copy(piece.embeddings.rows + piece.start * self._row_bytes, address, size)
            else:
                size = len(piece) * self._row_bytes
                self._stream.upload(address, self.table[piece], np.float32)
            address += size

    def _place_tokens(self, past: int, positions: Positions) -> dict[str, Binding]:
        """The inputs that say where the new tokens stand."""
        bindings: dict[str, Binding] = {}
        for name, array in step_inputs(self._declared, past, positions, padded(past)).items():
            if name == "total":  # GroupQueryAttention reads it on the host.
                bindings[name] = array
                continue
            most = self.chunk * (padded(self.shape.context) + self.chunk if name == "mask" else 3)
            bindings[name] = Tensor(address := self._buffer(name, 4 * most), array.shape)
            self._stream.upload(address, array)
        return bindings

    def _logits(self) -> Floats:
        return self._stream.download(self._buffers["logits"], (self.shape.vocabulary,))

    def _read(self, embeddings: Embeddings) -> Floats:
        self._stream.enter()
        return self._stream.download(embeddings.rows, (embeddings.count, self.shape.row_width()))

    def _place(self, rows: Floats, origin: str) -> Embeddings:
        self._stream.enter()
        self._stream.upload((handle := self._new_handle(len(rows), origin)).rows, rows)
        return handle

    def _buffer(self, name: str, size: int) -> int:
        """The address of a buffer that is allocated on first use, and that all sequences share."""
        if name not in self._buffers:
            self._buffers[name] = self._stream.allocate(size)
        return self._buffers[name]

    def _new_handle(self, count: int, origin: str) -> Embeddings:
        """A dropped handle's memory serves a later one. The stream's order makes that safe."""
        free = self._free[count]
        handle = Embeddings(
            count, free.pop() if free else self._stream.allocate(count * self._row_bytes), origin
        )
        weakref.finalize(handle, free.append, handle.rows)
        return handle
