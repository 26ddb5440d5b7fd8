"""The memory that a model needs on a device. Every figure here is an estimate; see docs/devices.md."""

from dataclasses import dataclass

from deixis.devices.profile import GB, Device

_MB = 2**20
_PROCESS = 140 * _MB
"""Python, numpy, OpenCV, PyAV, ONNX Runtime and the tokenizer."""
_CUDA = 400 * _MB
"""A CUDA context, with TensorRT's or ONNX Runtime's kernels."""
_HAND_MODELS = 40 * _MB
_BUILDER, _BUILDER_PER_BYTE = 700 * _MB, 3.2
_TORCH = 1250 * _MB
EXPORT_ROOM = 2560 * _MB
"""The most fp32 weights that an export holds. It takes a larger model a layer at a time."""
_LARGEST_COPIES = 2.5
"""The embedding table, the head, and the head as it was stored."""


@dataclass(frozen=True)
class Workload:
    """In bytes, but for `parameters` and `largest`, the weights of the largest tensor."""

    parameters: int
    largest: int
    vision: int
    decoder: int
    loaded: int
    """The weights as the runtime holds them, which can be wider than as they are stored."""
    embeddings: int
    cache: int
    activations: int
    frames: int
    """The sampled pictures and their embeddings, on the host."""
    hands: bool


@dataclass(frozen=True)
class Estimate:
    """In GB. `parts` and `build` count against the device; `export` against the machine that exports."""

    parts: dict[str, float]
    build: float | None
    export: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def fits(self, device: Device) -> bool:
        return max(self.total, self.build or 0) <= device.memory_gb


def estimate(work: Workload, device: Device, tensorrt: bool) -> Estimate:
    on_gpu = device.sm is not None
    on_host = not on_gpu or device.unified  # Otherwise these lie in the laptop's RAM, not in its GPU's.
    parts = {
        "weights": work.loaded,
        "embedding table": work.embeddings * on_host,
        "KV cache": work.cache,
        "activations": work.activations + work.frames * on_host,
        "hand models": _HAND_MODELS * work.hands,
        "runtime": _PROCESS * on_host + _CUDA * on_gpu,
        "system": device.reserved_gb * GB,
    }
    building = _BUILDER + _BUILDER_PER_BYTE * max(work.vision, work.decoder)
    exporting = _TORCH + 4 * work.parameters
    if 4 * work.parameters > EXPORT_ROOM:
        exporting = _TORCH + EXPORT_ROOM + round(_LARGEST_COPIES * 4 * work.largest)
    if tensorrt and device.compiles_ahead:
        exporting = max(exporting, round(_TORCH + building))
    build = None
    if tensorrt and not device.compiles_ahead:
        # An engine is read whole and then copied, so loading it peaks below building it.
        build = (building * on_host + work.loaded * (not on_host) + _CUDA + parts["system"]) / GB
    return Estimate({name: size / GB for name, size in parts.items()}, build, exporting / GB)
