"""One input of the model, as the user's own training or evaluation code saved it."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deixis.errors import InputError, first_line
from deixis.models.checkpoint.files import read_pickle, read_tensors
from deixis.runtime.hands.hand import JOINTS
from deixis.runtime.inputs.prompt import Ids
from deixis.runtime.types import Floats

_UNLABELLED = -100
_NAMES = {
    "input_ids": ("input_ids",),
    "pixel_values": ("pixel_values_videos", "pixel_values", "images"),
    "joints": ("joints", "keypoints"),
    "hand_tokens": ("hand_tokens", "hand_embeds"),
    "grid": ("video_grid_thw", "image_grid_thw"),
    **{name: (name,) for name in ("logits", "labels", "attention_mask", "hand_token_id")},
}


@dataclass(frozen=True, eq=False)
class Sample:
    """`ids` are the prompt's, without padding. `reply` has those of a training sample's answer."""

    ids: Ids
    reply: Ids
    pixels: Floats
    """Frames × 3 × height × width."""
    joints: Floats | None
    """Hands × 63, in the order in which they were saved."""
    hand_tokens: Floats | None
    hand_token_id: int | None
    logits: Floats | None
    unused: list[str]


def read_sample(path: Path) -> Sample:
    arrays = _load(path)
    taken = {key: next((arrays.pop(n) for n in names if n in arrays), None) for key, names in _NAMES.items()}
    ids, pixels = taken["input_ids"], taken["pixel_values"]
    if ids is None or pixels is None:
        raise InputError(
            f"{path} must hold input_ids and pixel_values. docs/match.md shows how to save them."
        )
    if ids.dtype.kind not in "iu" or not ids.size or ids.size != ids.shape[-1:][0]:
        raise InputError(
            f"input_ids in {path} must be the integers of one input, not {ids.dtype} {ids.shape}."
        )
    if (grid := taken["grid"]) is not None:
        pixels = _frames_of(path, pixels, grid.ravel().tolist())
    if pixels.ndim < 3 or pixels.shape[-3] != 3 or not pixels.size:
        raise InputError(
            f"pixel_values in {path} has shape {pixels.shape}, not frames × 3 × height × width. "
            "If those are patches, save their video_grid_thw too."
        )

    def rows(name: str, width: int | None = None) -> Floats | None:
        if (values := taken[name]) is None:
            return None
        if not values.ndim or not (width := width or values.shape[-1]) or values.size % width:
            raise InputError(
                f"{name} in {path} has shape {values.shape}, which is not rows of {width} numbers."
            )
        return values.reshape(-1, width).astype(np.float32)

    prompt, reply = _positions(path, ids.size, taken["attention_mask"], taken["labels"])
    if (logits := rows("logits")) is not None and len(logits) not in (1, ids.size):
        raise InputError(f"logits in {path} must be those of the last position, or of all {ids.size}.")
    if not np.isfinite(pixels).all():
        raise InputError(f"pixel_values in {path} holds NaN or infinity.")
    hand_id = taken["hand_token_id"]
    return Sample(
        ids=ids.ravel()[prompt].astype(np.int64),
        reply=ids.ravel()[reply].astype(np.int64),
        pixels=pixels.reshape(-1, *pixels.shape[-3:]).astype(np.float32),
        joints=rows("joints", 3 * JOINTS),
        hand_tokens=rows("hand_tokens"),
        hand_token_id=None if hand_id is None else int(hand_id.flat[0]),
        logits=None if logits is None else logits[min(prompt[-1], len(logits) - 1)],
        unused=list(arrays),
    )


def _frames_of(path: Path, patches: NDArray[Any], grid: list[int]) -> NDArray[Any]:
    """Qwen3-VL's processor gives patches of two frames, in squares of four. It repeats an odd last frame."""
    side = math.isqrt(patches.shape[-1] // 6) if patches.ndim else 0
    if len(grid) != 3 or patches.size != math.prod(grid) * 6 * side**2 or grid[1] % 2 or grid[2] % 2:
        raise InputError(
            f"pixel_values in {path} must be the patches of one video or photo, as its grid {grid} has them."
        )
    pairs, rows, columns = grid
    cut = patches.reshape(pairs, rows // 2, columns // 2, 2, 2, 3, 2, side, side)
    frames = cut.transpose(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, rows * side, columns * side)
    return frames[:-1] if len(frames) and np.array_equal(frames[-1], frames[-2]) else frames


def _positions(
    path: Path, count: int, mask: NDArray[Any] | None, labels: NDArray[Any] | None
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Those of the prompt, and those of the reply that a training sample's labels mark."""
    if any(each is not None and each.size != count for each in (mask, labels)):
        raise InputError(f"attention_mask and labels in {path} must be as long as its input_ids.")
    kept = np.arange(count) if mask is None else np.flatnonzero(mask)
    taught = np.flatnonzero(() if labels is None else labels.ravel()[kept] != _UNLABELLED)
    if (end := taught[0] if len(taught) else len(kept)) == 0:
        raise InputError(f"The labels or the mask in {path} leave no prompt. Save it without its answer.")
    return kept[:end], kept[end:]


def _load(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        raise InputError(f"There is no sample {path}. docs/match.md shows how to save one.")
    saved: Any
    if path.suffix == ".npz":
        try:
            with np.load(path, allow_pickle=False) as file:
                return dict(file)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Can't read {path} as plain arrays: {first_line(error)}") from error
    if path.suffix == ".safetensors":
        saved = {name: tensor.load() for name, tensor in read_tensors([path]).items()}
    elif not isinstance(saved := read_pickle(path), Mapping):
        raise InputError(f"{path} must hold a dict of tensors. docs/match.md shows how to save one.")
    return {str(name): _array(value) for name, value in saved.items() if value is not None}


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, list) and len(value) == 1:  # LLaVA passes its one video in a list.
        return _array(value[0])
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().numpy()
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.zeros(0)
