"""The full-precision model, as transformers and PEFT run it.

It shares no merging or graph code with the export, so it can catch their faults.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from psutil import virtual_memory

from deixis.errors import InputError
from deixis.models.reference.loading import load_model
from deixis.models.source import Source
from deixis.runtime.backends.wide_rows import widened
from deixis.runtime.types import Floats

_SHARE = 0.6
"""Of the free memory, for weights. The rest is for the layer at work, the KV cache and the activations."""


def free_room(device: torch.device) -> float:
    """The bytes of weights that a reference may hold there."""
    return _SHARE * (
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else virtual_memory().available
    )


class Reference:
    def __init__(self, source: Source, room: float, device: torch.device | str = "cpu") -> None:
        """It holds about `room` bytes of weights, and reads the rest layer by layer."""
        self._device = device
        self._architecture = source.architecture
        self._adapter = source.keypoint_adapter and deepcopy(source.keypoint_adapter).to(device)
        self.model = load_model(source, device, room)

    def layer(self, name: str) -> Any:
        return self.model.get_submodule(self._architecture.modules[name])

    @torch.inference_mode()
    def embeddings(self) -> Floats:
        """A newline that follows the whole video is one more row."""
        architecture = self._architecture
        rows = architecture.decoder.vocabulary
        ids = torch.arange(rows + len(architecture.prompt.video_end), device=self._device)
        table = self.layer("decoder.embed")(ids % rows)
        if architecture.prompt.video_end:
            table[rows] = self.model.get_parameter(architecture.tensors["newline"])
        return _checked(table)

    @torch.inference_mode()
    def encode_frame(self, pixels: Floats) -> Floats:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return _checked(self._architecture.encode(self.model, torch.from_numpy(pixels).to(self._device)))

    @torch.inference_mode()
    def encode_hand(self, joints: Floats) -> Floats:
        if self._adapter is None:
            raise ValueError("this model has no keypoint adapter")
        tokens = _checked(self._adapter(torch.from_numpy(joints).to(self._device)))
        return widened(tokens, self._architecture.shape().row_width())

    @torch.inference_mode()
    def logits(
        self, embeddings: Floats, last: int = 1, cache: Any = None, positions: NDArray[Any] | None = None
    ) -> Floats:
        """One row for each of the `last` positions. A `cache` holds the past, and is extended.

        `positions` may be left out if there is no past, and the model has no grid of them.
        """
        places = np.arange(len(embeddings)) if positions is None else positions
        rows, at = (torch.from_numpy(each).to(self._device) for each in (embeddings, places.astype(np.int64)))
        return _checked(
            self._architecture.decode(self.model, rows, at, last, cache=cache, use_cache=cache is not None)
        )


def _checked(tensor: torch.Tensor) -> Floats:
    if not all(end.isfinite() for end in tensor.aminmax()):
        raise InputError("The full-precision model itself gives NaN or infinity. Check its weights.")
    return tensor.cpu().numpy()
