"""The full-precision model behind the same seam as a bundle's backends."""

import torch
from psutil import virtual_memory
from transformers import DynamicCache

from deixis.models.reference import Reference
from deixis.models.source import Source
from deixis.runtime.answerer import Answerer
from deixis.runtime.backends.runner import Runner
from deixis.runtime.manifest import HandRule
from deixis.runtime.types import Floats

_SHARE = 0.6
"""Of the free memory, for weights. The rest is for the layer at work, the KV cache and the activations."""


class ReferenceRunner(Runner):
    def __init__(self, source: Source, device: torch.device, room: float | None = None) -> None:
        super().__init__(source.architecture.shape())
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else virtual_memory().available
        self.reference = Reference(source, _SHARE * free if room is None else room, device)
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.provider = f"transformers in fp32 on {where}"
        self._new_cache()

    def _new_cache(self) -> None:
        self._cache = DynamicCache()

    def _encode_frame(self, pixels: Floats) -> Floats:
        return self.reference.encode_frame(pixels[0])

    def _encode_hand(self, joints: Floats) -> Floats:
        return self.reference.encode_hand(joints)

    def _step(self, embeddings: Floats, past: int) -> Floats:
        if not past:
            self._cache = DynamicCache()
        elif extra := self._cache.get_seq_length() - past:
            self._cache.crop(-extra)
        return self.reference.logits(embeddings, cache=self._cache)


def answerer_on(runner: ReferenceRunner, source: Source) -> Answerer:
    architecture, hint = source.architecture, source.hint
    hands = HandRule(
        adapter=source.keypoint_adapter is not None, estimator=None, convention=hint.joints, tau=hint.tau
    )
    return Answerer(
        runner,
        source.prompter(),
        runner.reference.embeddings(),
        architecture.pixels,
        architecture.sampling,
        hands,
    )
