"""A backend and a device, and what that pair can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deixis.calib.ranges import Range
from deixis.calib.recipe import RECIPES
from deixis.devices.gpu import Driver, NoGpuError, find_gpu
from deixis.devices.profile import Device, device_names, gpu_precisions, read_device
from deixis.errors import InputError
from deixis.export import onnx_writer, trt_writer
from deixis.export.gguf.encoders import PROJECTORS
from deixis.export.gguf.types import BITS, canonical, planned_bits
from deixis.export.gguf.writer import onnx_vision_precision, write_gguf
from deixis.export.written import Written
from deixis.models.architecture import Network
from deixis.models.source import Source
from deixis.runtime.manifest import Backend, Precision
from deixis.runtime.types import Progress

Writer = Callable[[Path, Source, str, Mapping[str, Range], int, Progress], Written]
"""From the folder, the source, the precision, the activations' ranges and the context."""

_WRITERS: dict[str, Writer] = {
    "onnx": onnx_writer.write_graphs,
    "trt": partial(onnx_writer.write_graphs, plan_layer=trt_writer.plan_layer, tuned=False),
    "gguf": write_gguf,
}


@dataclass(frozen=True)
class Target:
    backend: Backend
    device: Device | None

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.sm is not None

    @property
    def compiles(self) -> bool:
        """Whether the export itself builds engines."""
        return self.backend == "trt" and self.device is not None and self.device.compiles_ahead

    @property
    def write(self) -> Writer:
        return _WRITERS[self.backend]

    def layer_bits(self, network: Network, precision: str) -> dict[str, float]:
        """What each linear layer is expected to store for a weight."""
        inputs = {name: network.shapes[f"{network.modules[name]}.weight"][1] for name in network.linears}
        gguf, plan = self.backend == "gguf", (trt_writer if self.backend == "trt" else onnx_writer).plan_layer
        wanted = RECIPES[onnx_vision_precision(precision) if gguf else precision].resolve(inputs)
        bits = {name: plan(name, wanted[name], inputs[name], True).bits for name in inputs}
        for name in inputs if gguf else ():
            if name.startswith("decoder."):
                bits[name] = planned_bits(precision, inputs[name])
            elif network.family in PROJECTORS:
                bits[name] = 32 if precision == "fp32" else 16
        return bits

    def half_cache(self, precision: str) -> bool:
        return precision == "fp16" or (precision != "fp32" and self.backend != "onnx")

    @property
    def precisions(self) -> tuple[str, ...]:
        if self.backend == "trt" and self.device is not None and self.device.sm is not None:
            return gpu_precisions(self.device.sm)
        return ("fp32", "fp16", "int8", "int4")

    @property
    def defaults(self) -> list[Precision]:
        """Best first. A GPU runs fp16 natively, and a CPU int8."""
        order: list[Precision] = ["fp16", "int8", "int4"] if self.on_gpu else ["int8", "int4"]
        return [precision for precision in order if precision in self.precisions]

    def resolve(self, precision: str | None) -> str | None:
        """The name under which the bundle records it. One that this pair can't run is refused."""
        known = list(self.precisions)
        if self.backend == "gguf":
            precision, known = precision and canonical(precision), list(map(canonical, BITS))
        if precision is not None and precision not in known:
            what = (
                self.device.name if self.backend == "trt" and self.device else f"The {self.backend} backend"
            )
            raise InputError(f"{what} has no precision {precision!r}. Use {', '.join(known)}.")
        return precision


def find_target(backend: Backend | None, device: str | Path | None) -> Target:
    """With no backend named, a GPU gets TensorRT. With no device named, TensorRT gets this machine's GPU."""
    if backend not in (None, *_WRITERS):
        raise InputError(f"There is no backend {backend!r}. Use {', '.join(_WRITERS)}.")
    found = None if device is None else read_device(device)
    if backend == "trt" and found is None:
        try:
            found = find_gpu(Driver()).as_device()
        except NoGpuError as error:
            choices = ", ".join(name for name in device_names() if name != "cpu")
            raise InputError(
                f"No GPU to build for: {error}. Pass one of these as --device: {choices}."
            ) from error
    if found is None or found.sm is None:
        if backend == "trt":
            raise InputError(f"{device} has no GPU, so it can't run TensorRT. Use --backend onnx.")
        return Target(backend or "onnx", found)
    return Target(backend or "trt", found)
