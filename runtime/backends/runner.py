"""The narrow seam between the runtime and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from pathlib import Path

import numpy as np

from deixis.errors import CheckError, InputError
from deixis.runtime.bundle import Bundle
from deixis.runtime.hands.networks import Network, bundled_network
from deixis.runtime.manifest import Shape
from deixis.runtime.types import Floats, Progress

Steps = list[Floats]
"""A prompt's embeddings, and then those of each token that is fed back."""


class Interrupted(Exception):
    """Work was stopped, and nothing of it counts."""


class Runner(ABC):
    """Holds one sequence's KV cache. A backend writes the four hooks; the checks here are shared."""

    provider: str
    """Where the model really runs."""
    proof: Path | None = None
    """For code compiled for this machine: a file that exists once it has matched the golden data."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._length = 0
        self._first: Runner | None = None  # A twin keeps alive the runner that owns the weights.

    @property
    def length(self) -> int:
        return self._length

    def encode_frame(self, pixels: Floats) -> Floats:
        """From 3 × size × size to tokens × width."""
        return finite(self._encode_frame(np.ascontiguousarray(pixels[None], np.float32)), "vision encoder")

    def encode_hand(self, joints: Floats) -> Floats:
        """From 21 × 3 to one token."""
        token = self._encode_hand(finite(np.ascontiguousarray(joints[None], np.float32), "keypoints"))
        return finite(token[0], "keypoint adapter")

    def append(self, embeddings: Floats) -> Floats:
        """Extends the sequence and returns its last position's logits. A failure leaves it as it was."""
        start, chunk = self._length, self.shape.chunk
        if embeddings.ndim != 2 or embeddings.shape[1] != self.shape.width or not len(embeddings):
            raise ValueError(f"expected one or more rows of {self.shape.width}, got {embeddings.shape}")
        if start + len(embeddings) > self.shape.context:
            raise InputError(
                f"{start + len(embeddings):,} tokens don't fit the context of {self.shape.context:,}. "
                "Use fewer frames."
            )
        rows = finite(np.ascontiguousarray(embeddings, np.float32), "embeddings")
        for offset in range(0, len(rows), chunk):
            logits = finite(self._step(rows[offset : offset + chunk], start + offset), "decoder")
        self._length = start + len(rows)
        return logits[0]

    def truncate(self, length: int) -> None:
        if not 0 <= length <= self._length:
            raise ValueError(f"can't truncate {self._length} tokens to {length}")
        self._length = length

    def twin(self) -> "Runner":
        """Another, empty sequence on the same weights. The two must take turns."""
        other = copy(self)
        other._length, other._first = 0, self
        other._new_cache()
        return other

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

    def hand_network(self, bundle: Bundle, graph: str, threads: int | None) -> Network:
        """One of the estimator's two models."""
        return bundled_network(bundle, graph, threads)

    @abstractmethod
    def _new_cache(self) -> None: ...

    @abstractmethod
    def _encode_frame(self, pixels: Floats) -> Floats: ...

    @abstractmethod
    def _encode_hand(self, joints: Floats) -> Floats: ...

    @abstractmethod
    def _step(self, embeddings: Floats, past: int) -> Floats:
        """Runs at most one chunk after `past` cached rows, caches its rows, and returns 1 × vocabulary."""


def causal_mask(past: int, new: int) -> Floats:
    """Added to the attention scores: new × (past + new)."""
    mask = np.zeros((new, past + new), np.float32)
    mask[:, past:] = np.triu(np.full((new, new), -np.inf, np.float32), 1)
    return mask


def cache_names(layers: int) -> list[tuple[str, str]]:
    """The decoder graph's inputs for the past, each with the output that holds its new rows."""
    return [(f"past_{part}.{n}", f"new_{part}.{n}") for n in range(layers) for part in ("key", "value")]


def finite(values: Floats, part: str) -> Floats:
    if not np.isfinite(values).all():
        raise CheckError(
            f"NaN or infinity came from the {part}, so there is no answer. Run `deixis verify` on the "
            "bundle, or export it at a higher precision."
        )
    return values
