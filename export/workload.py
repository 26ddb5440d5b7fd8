"""A network on a backend as plain sizes, for the estimates of memory and speed."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from deixis.calib.recipe import Recipe
from deixis.devices.memory import STAGING, Batching, Workload, batching
from deixis.devices.speed import Kernel, Shapes, Stack
from deixis.export.activations import WorkingMemory
from deixis.export.backends.backend import ExportBackend
from deixis.models.families.architecture import Network
from deixis.runtime.backends.graph_inputs import padded
from deixis.runtime.bundle.manifest import CPU_CHUNK

_FRAME_TEXT = 24
"""Tokens for a frame's label, its hand's label, and the hand token."""
_OTHER_TEXT = 512
"""Tokens for the rest of the prompt, and the answer."""


def context_for(network: Network, frames: int) -> int:
    tokens = network.vision.pictures(frames) * network.vision.tokens + frames * _FRAME_TEXT + _OTHER_TEXT
    return min(padded(tokens), network.decoder.context)


@dataclass(frozen=True)
class Deployment:
    network: Network
    target: ExportBackend
    recipe: Recipe

    def workload(self, frames: int, tokens: int, one_cache: bool, hands: int) -> Workload:
        """`tokens` is the context, and `hands` the bytes of the hand estimator."""
        network, target, stored = self.network, self.target, self._stored
        vision, row = network.vision, 4 * network.shape().row_width()
        pictures = frames * 3 * vision.patches * vision.patch**2
        visual = vision.pictures(frames) * vision.tokens * row
        if target.on_gpu:
            (token, frame), (chunk, batch) = self._activation_bytes(tokens), self._batching(tokens)
            rows = row * (2 * chunk + batch * vision.tokens)
            parts = WorkingMemory(
                chunk * token, chunk * self._cache_bytes, batch * frame, rows + visual, STAGING
            )
            working, on_host = target.working_memory(parts)
        else:
            working, on_host = self._cpu_activations(tokens), visual
        return Workload(
            parameters=network.parameters,
            largest=max(self._sizes.values()),
            engine=round(target.largest_engine(network, stored, self.recipe)),
            loaded=round(sum(stored.values())),
            embeddings=self._sizes["decoder.embed"] * (4 if self._exact else 2),
            cache=tokens * self._cache_bytes,
            live=frames > 1 and not one_cache,
            activations=working,
            frames=pictures + on_host,
            hands=hands,
        )

    def shapes(self, tokens: int) -> Shapes:
        vision, decoder = self.network.vision, self.network.decoder
        chunk, batch = self._batching(tokens)
        return Shapes(
            vision=self._stack("vision.", vision.layers, vision.width),
            patches=vision.patches,
            decoder=self._stack("decoder.", decoder.layers, decoder.heads * decoder.head_size),
            head_bytes=self._stored["decoder.head"],
            cache_bytes=self._cache_bytes,
            frame_tokens=vision.tokens + vision.group * _FRAME_TEXT,
            chunk=chunk,
            batch=batch,
            group=vision.group,
        )

    def _stack(self, prefix: str, layers: int, attention_width: int) -> Stack:
        """The head is left out, as it runs on one token. So is the projector, which is a few percent."""
        network, target = self.network, self.target
        plan, weights, size = target.plan_layer(network), defaultdict[Kernel, float](float), 0.0
        for name, precision in self.recipe.resolve(network.linears).items():
            if name.startswith(prefix) and name != "decoder.head":
                layer = plan(name, precision, network.matrix(name)[1], True)
                weights[target.kernel(layer, 8 * self._stored[name] / self._sizes[name])] += self._sizes[name]
                size += self._stored[name]
        return Stack(
            weights, size, layers, attention_width, "fp16" if target.on_gpu and not self._exact else "fp32"
        )

    @property
    def _exact(self) -> bool:
        return self.recipe.precisions == {"fp32"}

    @property
    def _cache_bytes(self) -> int:
        return self.network.decoder.cached_values * (2 if self.target.half_cache(self.recipe) else 4)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """The number of weights in each layer and lone tensor."""
        network = self.network
        paths = {name: f"{path}.weight" for name, path in network.modules.items()} | dict(network.tensors)
        return {name: math.prod(network.shapes[path]) for name, path in paths.items()}

    @cached_property
    def _stored(self) -> dict[str, float]:
        """The bytes of each on the device."""
        bits = self.target.layer_bits(self.network, self.recipe)
        return {
            name: size * bits.get(name, 32) / 8
            for name, size in self._sizes.items()
            if name != "decoder.embed"
        }

    def _activation_bytes(self, tokens: int) -> tuple[int, int]:
        return self.target.activations.bytes_for(
            self.network, tokens, self.network.blocks if self._exact else ()
        )

    def _batching(self, tokens: int) -> Batching:
        if self.target.device is None or not self.target.on_gpu:
            return Batching(CPU_CHUNK, 1)
        needs = self._activation_bytes(tokens)
        return batching(self.target.device.memory_gb, *needs, tokens, self.network.vision.tokens)

    def _cpu_activations(self, tokens: int) -> int:
        """One frame and one chunk in fp32, with their attention scores."""
        network = self.network
        vision, decoder, patches = network.vision, network.decoder, network.vision.patches
        encoding = vision.heads * patches**2 + 2 * patches * network.matrix("vision.0.fc1")[0]
        prefill = 3 * CPU_CHUNK * (decoder.heads * tokens + network.matrix("decoder.0.up")[0])
        return 4 * (encoding + prefill + 4 * tokens * decoder.kv_heads * decoder.head_size)
