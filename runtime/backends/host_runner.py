"""The base of the runners whose library takes and gives embeddings in the host's memory."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from deixis.runtime.backends.runner import KEYPOINT_ADAPTER, VISION_ENCODER, Positions, Runner
from deixis.runtime.backends.segments import Embeddings, Piece, Span
from deixis.runtime.types import Floats, Picture, Table


class HostRunner(Runner):
    """A handle holds an array, and each chunk's rows are joined into one block."""

    @abstractmethod
    def _run_vision(self, pictures: Sequence[Picture]) -> Sequence[Floats]: ...

    @abstractmethod
    def _run_adapter(self, joints: Floats) -> Sequence[Floats]: ...

    @abstractmethod
    def _run_decoder(self, rows: Floats, past: int, positions: Positions, last: bool) -> Floats:
        """If the chunk is the `last`, it returns the logits. Otherwise the result is not used."""

    def _encode_frames(self, pictures: Sequence[Picture]) -> list[Embeddings]:
        return [self._place(rows, VISION_ENCODER) for rows in self._run_vision(pictures)]

    def _encode_hands(self, joints: Floats) -> list[Embeddings]:
        return [self._place(row[None], KEYPOINT_ADAPTER) for row in self._run_adapter(joints)]

    def _step(self, pieces: Sequence[Piece], past: int, positions: Positions, last: bool) -> None:
        self._result = self._run_decoder(join(pieces, self.table), past, positions, last)

    def _logits(self) -> Floats:
        return self._result.reshape(-1)

    def _read(self, embeddings: Embeddings) -> Floats:
        return embeddings.rows

    def _place(self, rows: Floats, origin: str) -> Embeddings:
        return Embeddings(len(rows), rows, origin)


def join(pieces: Sequence[Piece], table: Table) -> Floats:
    """A chunk's rows, from the embedding table and from handles on the host."""
    rows = [p.embeddings.rows[p.start : p.stop] if isinstance(p, Span) else table[p] for p in pieces]
    return np.concatenate(rows, dtype=np.float32)
