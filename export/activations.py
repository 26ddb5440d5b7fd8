"""The working memory of a model on a GPU, estimated from its shapes."""

from collections.abc import Collection
from dataclasses import dataclass

from deixis.models.families.architecture import Network

_SCORE_BYTES = 8
"""Attention that is not fused holds its scores and their softmax in fp32."""


@dataclass(frozen=True)
class ActivationModel:
    """How one backend holds the values between its layers."""

    value_bytes: int
    mask_bytes: int = 0
    """For each pair of a new token and a token of the context, if the mask is written out."""
    sets_cache_rows_aside: bool = False
    """Whether a chunk's new cache rows are written to a place of their own first."""

    def bytes_for(self, network: Network, context: int, wide: Collection[str]) -> tuple[int, int]:
        """For each token of a chunk, and for each frame of a batch. `wide` blocks have attention in fp32.

        The peak is in the MLP, with the gate, the other factor and their product beside the residual stream.
        """
        vision, decoder, size = network.vision, network.decoder, self.value_bytes
        patches = vision.patches + 1
        token = size * 3 * network.matrix("decoder.0.up")[0] + 4 * 6 * decoder.width
        frame = patches * (size * 2 * network.matrix("vision.0.fc1")[0] + 4 * 6 * vision.width)
        token += self.mask_bytes * context
        if self.sets_cache_rows_aside:
            token += 2 * decoder.cached_values
        if any(block.startswith("decoder.") for block in wide):
            token += _SCORE_BYTES * decoder.heads * context
        if any(block.startswith("vision.") for block in wide):
            frame += _SCORE_BYTES * vision.heads * patches**2
        return token, frame


@dataclass(frozen=True)
class WorkingMemory:
    """The parts of one prompt's working memory, in bytes. A backend says where each lies."""

    chunk: int
    """The activations of one chunk of prefill."""
    cache_rows: int
    """That chunk's rows of the KV cache."""
    batch: int
    """The activations of one batch of frames."""
    tokens: int
    """The frames' visual tokens, and the rows that go from one graph to the next."""
    staging: int
    """Page-locked memory for uploads."""
