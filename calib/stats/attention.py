"""Which attention layers keep their result in fp16, where a GPU has a fused kernel for them.

Qwen2's query and key biases are in the hundreds, and in fp16 would drown the rest. Softmax ignores what
all keys have in common, so the keys' mean bias is taken off before they are rounded.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deixis.models.families.architecture import DecoderSpec
from deixis.models.reference.model import Reference
from deixis.models.source import Source
from deixis.runtime.types import Floats

HALF_ERROR = 0.01
"""The relative error that fp16 may cause in one layer's attention. Beyond it, the layer stays in fp32."""
_QUERIES, _SHORTEST_SPAN, _STORED = 64, 512, "attention."


def rotary_angles(spec: DecoderSpec, count: int) -> Floats:
    """Positions × half a head, rounded as transformers rounds them."""
    exponents = np.arange(0, spec.head_size, 2, dtype=np.float32) / np.float32(spec.head_size)
    rates = 1 / (spec.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    return np.outer(np.arange(count, dtype=np.float32), rates).astype(np.float32)


def key_centre(source: Source, block: str, context: int) -> Floats:
    """The rotated key bias, averaged over the positions of a context: KV heads × head size."""
    spec = source.architecture.decoder
    bias = torch.from_numpy(source.tensor(f"{block}.k.bias")).view(spec.kv_heads, -1)
    angles = torch.from_numpy(rotary_angles(spec, _SHORTEST_SPAN << _span_number(context)))
    return _rotate(bias, angles.cos().mean(0), angles.sin().mean(0)).numpy()


def wide_blocks(arrays: Mapping[str, Floats], context: int) -> frozenset[str]:
    """From what `recording_attention` found, the blocks that need fp32 in a context of that length."""
    found = {key.removeprefix(_STORED): each for key, each in arrays.items() if key.startswith(_STORED)}
    at = _span_number(context)
    return frozenset(name for name, errors in found.items() if not errors[: at + 1][-1] <= HALF_ERROR)


@contextmanager
def recording_attention(reference: Reference, source: Source) -> Iterator[dict[str, Floats]]:
    """Yields a dict that fills as the reference runs, with each block's worst error in fp16.

    Centred keys have one error for each length of context that is a power of two.
    """
    errors: dict[str, Floats] = {}
    seen: dict[str, Tensor] = {}

    def record(name: str, module: object, args: object, result: Tensor) -> None:
        block, _, part = name.rpartition(".")
        seen.update(zip(part, result.detach().flatten(0, -2).chunk(len(part), -1), strict=True))
        if len(seen) == 3:
            found = np.array(_errors(source, block, *(seen.pop(each) for each in "qkv")), np.float32)
            errors[_STORED + block] = np.maximum(found, errors.get(_STORED + block, found))

    with ExitStack() as hooks:
        for name in source.architecture.linears:
            if name.rpartition(".")[2] in ("q", "k", "v", "qkv"):
                hooks.enter_context(reference.layer(name).register_forward_hook(partial(record, name)))
        yield errors


def _errors(source: Source, block: str, *projected: Tensor) -> list[float]:
    vision, spec = source.architecture.vision, source.architecture.decoder
    size = vision.width // vision.heads if block.startswith("vision.") else spec.head_size
    queries, keys, values = (each.unflatten(1, (-1, size)).transpose(0, 1) for each in projected)
    count, device = keys.shape[1], keys.device
    if source.has(f"{block}.q_norm.weight"):
        queries, keys = (
            torch.rms_norm(
                each, [size], torch.from_numpy(source.tensor(f"{block}.{name}.weight")).to(device), spec.eps
            )
            for each, name in ((queries, "q_norm"), (keys, "k_norm"))
        )
    asked = torch.arange(count - 1, -1, -max(count // _QUERIES, 1), device=device)
    queries = queries[:, asked]
    if block.startswith("vision."):
        return [_error(queries, _half(queries), keys, values, torch.zeros((), device=device))]
    mask = torch.where(torch.arange(count, device=device) <= asked[:, None], 0, -torch.inf)

    def error(first: int, centre: Tensor) -> float:
        angles = torch.from_numpy(rotary_angles(spec, first + count)[first:]).to(device)
        cos, sin = angles.cos(), angles.sin()
        exact, rounded = (_rotate(each, cos[asked], sin[asked]) for each in (queries, _half(queries)))
        return _error(exact, _half(rounded), _rotate(keys, cos, sin) - centre.to(device), values, mask)

    if not source.has(f"{block}.k.bias"):
        return [error(0, torch.zeros(()))]
    errors = []
    for span in (_SHORTEST_SPAN << number for number in range(_span_number(spec.context) + 1)):
        centre = torch.from_numpy(key_centre(source, block, span))[:, None]
        errors.append(np.max([error(first, centre) for first in {0, max(span - count, 0)}]))  # At both ends.
    return errors


def _error(queries: Tensor, rounded_queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> float:
    """It rounds the scores too, since a fused kernel may hold them in fp16. An overflow gives NaN."""
    group, scale = len(queries) // len(keys), keys.shape[-1] ** -0.5
    keys, values = (each.repeat_interleave(group, 0) for each in (keys, values))
    exact = (queries @ keys.mT * scale + mask).softmax(-1) @ values
    rounded = (_half(rounded_queries @ _half(keys).mT * scale) + mask).softmax(-1) @ _half(values)
    return float((rounded - exact).norm() / exact.norm().clamp(min=1e-30))


def _half(values: Tensor) -> Tensor:
    return values.half().float()


def _rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = values.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _span_number(context: int) -> int:
    """How often the shortest span must be doubled to cover a context."""
    return ((context - 1) // _SHORTEST_SPAN).bit_length()
