"""The time that a model takes on a device, by a roofline. All of it is an estimate; see docs/devices.md.

A step takes as long as its arithmetic or as reading its weights and cache, whichever is slower, and a little
more for each layer.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from operator import add
from typing import NamedTuple

from deixis.devices.profile import Arithmetic, Device

QUESTION_TOKENS = 40
"""A short question with four options, and the words around it."""
SPREAD = 1.6
"""The range is from the estimate divided by this to the estimate times this."""
_THOR = 110
_LIMITS = ("arithmetic", "memory bandwidth", "the overhead of each layer")


class Kernel(NamedTuple):
    """How a linear layer is multiplied. If it `unpacks`, its weights first change their type."""

    arithmetic: Arithmetic
    unpacks: bool = False


class Efficiency(NamedTuple):
    """The shares of a device's peak rates that real kernels reach. `make speed-fit` fits them."""

    plain: float
    unpacking: float
    bandwidth: float
    layer_seconds: float


GPU = Efficiency(plain=0.45, unpacking=0.49, bandwidth=0.73, layer_seconds=6e-5)
THOR = GPU._replace(plain=0.31, unpacking=0.17)
"""Its tensor cores are six times an AGX Orin's, on nearly the same memory."""
CPU = Efficiency(plain=0.82, unpacking=0.25, bandwidth=1, layer_seconds=4.7e-4)


@dataclass(frozen=True)
class Stack:
    """A transformer's layers. `weights` counts those that each token is multiplied by, for each kernel."""

    weights: Mapping[Kernel, float]
    bytes: float
    layers: int
    attention_width: int
    attention: Arithmetic


@dataclass(frozen=True)
class Shapes:
    """All of a model that its speed depends on."""

    vision: Stack
    patches: int
    decoder: Stack
    head_bytes: float
    cache_bytes: int
    """For each token."""
    frame_tokens: int
    """With the frame's labels and its hand."""
    chunk: int
    batch: int
    group: int = 1
    """The frames that the encoder takes as one. The other sizes are for so many together."""


@dataclass(frozen=True)
class Speed:
    """`ranges` has a low and a high value for each figure, and `limits` says what bounds it."""

    cold_seconds: float
    question_seconds: float
    frames_per_second: float
    tokens_per_second: float
    ranges: dict[str, tuple[float, float]]
    limits: dict[str, str]


@dataclass(frozen=True)
class Seconds:
    """Time, by what it is spent on."""

    arithmetic: float = 0
    bandwidth: float = 0
    overhead: float = 0

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(*map(add, astuple(self), astuple(other)))

    def __mul__(self, count: float) -> "Seconds":
        return Seconds(*(count * part for part in astuple(self)))

    @property
    def total(self) -> float:
        return sum(astuple(self))

    @property
    def limit(self) -> str:
        return max(zip(astuple(self), _LIMITS, strict=True))[1]


@dataclass(frozen=True)
class Roofline:
    shapes: Shapes
    device: Device
    efficiency: Efficiency

    def encode(self, frames: int) -> Seconds:
        vision, patches, batch = self.shapes.vision, self.shapes.patches, min(frames, self.shapes.batch)
        return self._step(vision, batch * patches, patches, vision.bytes) * (frames / batch)

    def append(self, tokens: int, past: int) -> Seconds:
        shapes, total = self.shapes, Seconds()
        for done in range(0, tokens, shapes.chunk):
            new = min(shapes.chunk, tokens - done)
            read = shapes.decoder.bytes + shapes.cache_bytes * (past + done + new)
            read += shapes.head_bytes * (done + new == tokens)
            total += self._step(shapes.decoder, new, past + done + new / 2, read)
        return total

    def _step(self, stack: Stack, tokens: int, attended: float, read: float) -> Seconds:
        device, share = self.device, self.efficiency
        assert device.bandwidth_gbs is not None
        operations = [(kernel, 2 * count) for kernel, count in stack.weights.items()]
        operations.append((Kernel(stack.attention), 4 * stack.layers * stack.attention_width * attended))
        computing = tokens * sum(
            count / (device.rate(kernel.arithmetic) * (share.unpacking if kernel.unpacks else share.plain))
            for kernel, count in operations
        )
        reading = read / (device.bandwidth_gbs * 1e9 * share.bandwidth)
        slower = Seconds(arithmetic=computing) if computing > reading else Seconds(bandwidth=reading)
        return slower + Seconds(overhead=stack.layers * share.layer_seconds)


def efficiency_of(device: Device) -> Efficiency:
    return CPU if device.sm is None else THOR if device.sm == _THOR else GPU


def estimate_speed(shapes: Shapes, device: Device, frames: int) -> Speed | None:
    """None if the device's profile has no rates. Reading the video and finding hands are not counted."""
    if device.bandwidth_gbs is None or not device.tops:
        return None
    frames = -(-frames // shapes.group)
    model, window = Roofline(shapes, device, efficiency_of(device)), frames * shapes.frame_tokens
    stages = {
        "cold_seconds": model.encode(frames) + model.append(window + QUESTION_TOKENS, 0),
        "question_seconds": model.append(QUESTION_TOKENS, window),
        # A live window prefills each frame twice, and is half full on average.
        "frames_per_second": (model.encode(1) + model.append(shapes.frame_tokens, window // 2) * 2)
        * (1 / shapes.group),
        "tokens_per_second": model.append(1, window + QUESTION_TOKENS),
    }
    figures = {
        name: seconds.total ** (-1 if name.endswith("per_second") else 1) for name, seconds in stages.items()
    }
    return Speed(
        **figures,
        ranges={name: (value / SPREAD, value * SPREAD) for name, value in figures.items()},
        limits={name: seconds.limit for name, seconds in stages.items()},
    )
