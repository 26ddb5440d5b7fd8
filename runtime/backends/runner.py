"""The narrow seam between the runtime and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from pathlib import Path

import numpy as np

from deixis.errors import InputError, MismatchError
from deixis.runtime.backends.segments import Embeddings, Piece, Segment, chunks, token_count
from deixis.runtime.backends.wide_rows import WideTable, widened
from deixis.runtime.bundle.files import Bundle, Flavour
from deixis.runtime.bundle.manifest import Shape
from deixis.runtime.hands.networks import HandGraph, Network, onnx_network
from deixis.runtime.inputs.positions import Positions as Positions
from deixis.runtime.inputs.positions import grid_positions
from deixis.runtime.types import Floats, Picture, Progress, Table

VISION_ENCODER, KEYPOINT_ADAPTER = "vision encoder", "keypoint adapter"

Steps = list[Sequence[Segment]]
"""A prompt, and then each token that is fed back."""


class Interrupted(Exception):
    """Work was stopped, and nothing of it counts."""


class Runner(ABC):
    """Holds one sequence's KV cache. A backend writes the abstract methods; the checks here are shared."""

    provider: str
    """Where the model really runs."""
    on_gpu = False
    flavour: Flavour = "cpu"
    """Of the ONNX graphs that it runs, where the bundle has several."""
    verified_marker: Path | None = None
    """For a GPU: a file that exists once the bundle has matched its golden data there."""

    def __init__(self, shape: Shape, table: Table) -> None:
        self.shape, self.table = shape, WideTable(table, shape.row_width()) if shape.deepstack else table
        self.chunk, self.batch = shape.chunk, shape.batch
        self.guard: Callable[[], None] = lambda: None
        """Called before and after work on the weights. It raises if their files have changed."""
        self.before_chunk: Callable[[], None] = lambda: None
        """Called where another sequence may take a turn."""
        self._length = 0
        self._following = np.zeros(shape.context + 1, np.int32)
        """With a grid of positions: the next token's position, for each length of the sequence."""
        self._first: Runner | None = None  # It owns the weights, so a later sequence keeps it alive.

    @property
    def length(self) -> int:
        return self._length

    def encode_frames(self, pictures: Sequence[Picture]) -> list[Embeddings]:
        """The visual tokens of pictures that have the model's own size, `batch` at a time."""
        self.guard()
        starts = range(0, len(pictures), self.batch)
        frames = [each for at in starts for each in self._encode_frames(pictures[at : at + self.batch])]
        self.guard()
        return frames

    def encode_hands(self, joints: Sequence[Floats]) -> list[Embeddings]:
        """One token for each hand of 21 × 3 joints."""
        self.guard()
        return self._encode_hands(finite(np.array(joints, np.float32), "keypoints")) if len(joints) else []

    def append(self, segments: Sequence[Segment], positions: Positions | None = None) -> Floats:
        """Extends the sequence, and returns its last token's logits.

        `positions` has each new token's rotary position, which by default is its index in the cache.
        A model with a `position_grid` has three for each token, which by default follow from the frames.
        Logits that are not finite are an error, and empty the cache. Any other failure leaves it as it was.
        """
        start, count, context = self._length, token_count(segments), self.shape.context
        if start + count > context:
            raise InputError(
                f"{start + count:,} tokens don't fit the context of {context:,}. Use fewer frames."
            )
        grid = self.shape.position_grid
        positions = np.array(self._positions(segments, count) if positions is None else positions, np.int32)
        wanted = (count, 3) if grid else (count,)
        if not count or positions.shape != wanted or not 0 <= positions.min() <= positions.max() < context:
            raise ValueError(f"expected one or more tokens, each with a position from 0 to {context - 1}")
        for number, pieces in enumerate(chunks(segments, self.chunk)):
            self.before_chunk()
            self.guard()
            done = number * self.chunk
            self._step(pieces, start + done, positions[done : done + self.chunk], done + self.chunk >= count)
        logits = self._logits()
        self.guard()
        if not np.isfinite(logits).all():
            self._length = 0
            self._clear_cache()  # A NaN there would get through the mask, even once truncated.
            for segment in segments:
                if isinstance(segment, Embeddings):
                    self.read(segment)  # It raises if the fault is an encoder's.
            finite(logits, "decoder")
        self._length = start + count
        if grid:
            self._following[start + 1 : self._length + 1] = np.maximum.accumulate(positions.max(1)) + 1
        return logits

    def _positions(self, segments: Sequence[Segment], count: int) -> Positions:
        if (grid := self.shape.position_grid) is None:
            return np.arange(self._length, self._length + count, dtype=np.int32)
        sizes = np.array([each.count if isinstance(each, Embeddings) else 1 for each in segments], int)
        visual = np.repeat(sizes == self.shape.tokens_per_frame, sizes)
        return grid_positions(visual, grid, int(self._following[self._length]))

    def truncate(self, length: int) -> None:
        if not 0 <= length <= self._length:
            raise ValueError(f"can't truncate {self._length} tokens to {length}")
        self._length = length

    def read(self, embeddings: Embeddings) -> Floats:
        """The rows on the host, for checks and calibration. No answer needs them there."""
        return finite(self._read(embeddings), embeddings.origin)

    def place(self, rows: Floats) -> Embeddings:
        """A handle to rows that were made elsewhere, such as the full-precision model's."""
        wide = widened(np.atleast_2d(rows), self.shape.row_width())
        return self._place(np.ascontiguousarray(wide, np.float32).reshape(-1, wide.shape[-1]), "embeddings")

    def new_sequence(self) -> "Runner":
        """Another, empty sequence on the same weights. The two must take turns."""
        other = copy(self)
        other._length, other._first, other._following = 0, self, np.zeros_like(self._following)
        other._new_cache()
        return other

    def wait(self) -> None:  # noqa: B027
        """Returns when the device has done all that it was given. Only a timer needs that."""

    def interrupt(self, on: bool) -> None:  # noqa: B027
        """From any thread. While it is on, a backend that can stop early raises `Interrupted`."""

    def run_all(self, sequences: Sequence[Steps], progress: Progress) -> Floats:
        """The logits after every step of every sequence. It leaves the cache empty."""
        rows = []
        for done, steps in enumerate(sequences):
            progress("Checking the decoder", done, len(sequences))
            self.truncate(0)
            rows += [self.append(step) for step in steps]
        self.truncate(0)
        return np.stack(rows)

    def hand_network(self, bundle: Bundle, graph: HandGraph, threads: int | None) -> Network:
        """One of the estimator's models. It may run in a thread of its own, beside the runner."""
        on_gpu = self.on_gpu and graph.heavy
        return onnx_network(bundle.path(bundle.graph(graph.name, self.flavour)), threads, on_gpu)

    @abstractmethod
    def _new_cache(self) -> None: ...

    def _clear_cache(self) -> None:  # noqa: B027
        """For a backend that reads cached rows beyond the sequence's end."""

    @abstractmethod
    def _encode_frames(self, pictures: Sequence[Picture]) -> list[Embeddings]: ...

    @abstractmethod
    def _encode_hands(self, joints: Floats) -> list[Embeddings]: ...

    @abstractmethod
    def _step(self, pieces: Sequence[Piece], past: int, positions: Positions, last: bool) -> None:
        """Runs and caches one chunk after `past` cached tokens. Only the `last` chunk needs the head."""

    @abstractmethod
    def _logits(self) -> Floats:
        """Those of the last step."""

    @abstractmethod
    def _read(self, embeddings: Embeddings) -> Floats: ...

    @abstractmethod
    def _place(self, rows: Floats, origin: str) -> Embeddings: ...


def finite(values: Floats, part: str) -> Floats:
    if not np.isfinite(values).all():
        raise MismatchError(
            f"NaN or infinity came from the {part}, so there is no answer. Run `deixis verify` on the "
            "bundle, or export it at a higher precision."
        )
    return values
