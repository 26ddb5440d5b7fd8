"""TensorRT's precisions, memory, writer and compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from deixis.calib.recipe import STATIC_VISION, Recipe
from deixis.devices.gpu import Driver, NoGpuError, find_gpu
from deixis.devices.profile import Device, device_names, gpu_precisions
from deixis.errors import InputError
from deixis.export.activations import ActivationModel, WorkingMemory
from deixis.export.backends.backend import ExportBackend
from deixis.export.backends.tensorrt import writer
from deixis.export.job import Job, Written
from deixis.export.layer_plan import LayerPlan, PlanLayer
from deixis.export.self_check import Checker
from deixis.models.families.architecture import Network
from deixis.runtime.backends.tensorrt.library import RTX, open_library
from deixis.runtime.bundle.files import Bundle
from deixis.runtime.bundle.manifest import EngineOrigin, Manifest, Precision
from deixis.runtime.system.heap import trim_heap
from deixis.runtime.types import Progress


@dataclass(frozen=True)
class TensorRtExport(ExportBackend):
    """It always has a GPU, whose compute capability is `sm`."""

    name = "trt"
    activations = ActivationModel(value_bytes=2, sets_cache_rows_aside=True)
    hand_flavours = ("portable",)

    device: Device
    sm: int

    @classmethod
    def on(cls, device: Device | None) -> ExportBackend:
        """With no device, it builds for this machine's GPU."""
        device = device or _this_gpu()
        if device.sm is None:
            raise InputError(f"{device.name} has no GPU, so it can't run TensorRT. Use --backend onnx.")
        if not device.runs_tensorrt:
            raise InputError(
                f"TensorRT for RTX has no fp32 matrix product for {device.name} (SM{device.sm}), and the "
                "keypoint adapter and the patch embedding need one. Use --backend onnx or --backend gguf."
            )
        return cls(device, device.sm)

    @property
    def precisions(self) -> tuple[str, ...]:
        return gpu_precisions(self.sm)

    @property
    def defaults(self) -> list[Precision]:
        """A Jetson widens int8 weights, so there only 8-bit arithmetic saves either time or memory."""
        return super().defaults if self.device.compiles_ahead else ["w8a8", "fp16", "int4"]

    def calibrated(self, recipe: Recipe) -> Recipe:
        """With measured ranges, TensorRT can do the vision encoder's arithmetic in int8."""
        return replace(recipe, rules=STATIC_VISION + recipe.rules)

    def plan_layer(self, network: Network) -> PlanLayer:
        return partial(writer.plan_layer, network)

    def loaded_bits(self, layer: LayerPlan) -> float:
        return writer.loaded_bits(layer, self.device)

    def working_memory(self, memory: WorkingMemory) -> tuple[int, int]:
        """The engines share one block of memory, which the new cache rows are not in."""
        on_gpu, on_host = super().working_memory(memory)
        return on_gpu - min(max(memory.chunk - memory.cache_rows, 0), memory.batch), on_host

    def largest_engine(self, network: Network, stored: Mapping[str, float], recipe: Recipe) -> float:
        def size(*prefixes: str) -> float:
            return sum(each for name, each in stored.items() if name.startswith(prefixes))

        parts = writer.decoder_parts(network, self.layer_bits(network, recipe), self.device)
        decoders = (size(*(f"decoder.{number}." for number in layers)) for layers in parts)
        return max(sum(stored.values()) - size("decoder."), size("decoder.head"), *decoders)

    def require_libraries(self, provider: Checker) -> None:
        super().require_libraries(provider)
        if self.device.compiles_ahead:
            open_library(RTX)

    def write(self, folder: Path, job: Job) -> Written:
        return writer.write_trt(folder, job, self.device, self.activations)

    def compile(self, bundle: Bundle, progress: Progress) -> dict[str, EngineOrigin]:
        """An RTX GPU's engines are built now. Any other GPU builds its own from the graphs."""
        for graph in writer.engine_graphs(bundle):
            writer.check_graph(bundle.path(graph))
        if not self.device.compiles_ahead:
            return {}
        trim_heap()  # The builder needs the memory that the self-check has freed.
        return writer.write_engines(bundle, open_library(RTX), self.sm, progress)

    def remaining_steps(self, manifest: Manifest) -> list[str]:
        compiled = "nothing yet. The graphs keep to the operators of TensorRT 10.3"
        guide = "docs/jetpack-6.md or docs/jetpack-7.md"
        first_use = "builds the engines, which takes minutes, and checks them"
        checked = "the graphs, in ONNX Runtime, as above"
        if manifest.has_nvfp4:
            compiled, checked = "nothing yet", "a simulation of NVFP4 on the same weights, in ONNX Runtime"
        if origin := next(iter(manifest.engines.values()), None):
            compiled = (
                f"{', '.join(manifest.engines)}, for {origin.gpu} with {origin.library} {origin.version}"
            )
            guide, first_use = "docs/laptops.md", "checks the engines"
        return [
            f"Compiled: {compiled}.",
            f"Checked in another runtime: {checked}.",
            "Run on the target: nothing yet.",
            "",
            f"Copy the bundle to the {manifest.device}, and install deixis there as in {guide}.",
            f"Its first use {first_use} against full precision.",
        ]

    @property
    def _refuser(self) -> str:
        return self.device.name


def _this_gpu() -> Device:
    try:
        return find_gpu(Driver()).as_device()
    except NoGpuError as error:
        choices = ", ".join(name for name in device_names() if name != "cpu")
        raise InputError(
            f"No GPU to build for: {error}. Pass one of these as --device: {choices}."
        ) from error
