"""What an export must know about a backend. `registry.py` lists one subclass for each."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from deixis.calib.recipe import CALIBRATED_RECIPES, NEEDS_CALIBRATION, RECIPES, Recipe
from deixis.devices.profile import Arithmetic, Device
from deixis.devices.speed import Kernel
from deixis.errors import InputError
from deixis.export.activations import ActivationModel, WorkingMemory
from deixis.export.job import Job, Written
from deixis.export.layer_plan import LayerPlan, PlanLayer
from deixis.export.self_check import Checker, check_graphs
from deixis.models.families.architecture import Network
from deixis.runtime.backends.onnx.sessions import onnx_runtime, require_cuda
from deixis.runtime.bundle.files import Bundle, Flavour
from deixis.runtime.bundle.manifest import Backend, EngineOrigin, Manifest, Precision
from deixis.runtime.bundle.replay import Verification
from deixis.runtime.types import Progress


@dataclass(frozen=True)
class ExportBackend(ABC):
    """A backend on one device, or on none in particular: its precisions, its memory and its writer.

    The defaults are those of a backend that writes ONNX graphs.
    """

    name: ClassVar[Backend]
    activations: ClassVar[ActivationModel]
    hand_flavours: ClassVar[tuple[Flavour, ...]] = ("portable", "cuda")
    """Of a hand estimator's graphs, if it has several."""

    device: Device | None

    @classmethod
    def on(cls, device: Device | None) -> "ExportBackend":
        """The backend for that device. It raises if the device can't run it."""
        return cls(device)

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.sm is not None

    # Precisions and recipes.

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("fp32", "fp16", "int8", "int4")

    @property
    def defaults(self) -> list[Precision]:
        """The precisions that a plan may choose, best first. A GPU runs fp16 natively, and a CPU int8."""
        order: list[Precision] = ["fp16", "int8", "int4"] if self.on_gpu else ["int8", "int4"]
        return [precision for precision in order if precision in self.precisions]

    def recipe(self, precision: str, calibrated: bool) -> Recipe:
        """The built-in recipe for a precision. One that can't run here is refused."""
        self._require(precision, self.precisions)
        recipe = (CALIBRATED_RECIPES if calibrated else RECIPES)[precision]
        return self.calibrated(recipe) if calibrated and precision in ("int8", "int4") else recipe

    def calibrated(self, recipe: Recipe) -> Recipe:
        """A built-in recipe, with what calibration allows this backend beyond it."""
        return recipe

    def admit(self, recipe: Recipe, calibrated: bool) -> Recipe:
        """The recipe as it will be exported. One that can't run here is refused."""
        for precision in sorted(recipe.precisions):
            self._require(precision, self.precisions)
        if not calibrated and (needy := [each for each in NEEDS_CALIBRATION if each in recipe.precisions]):
            raise InputError(f"{needy[-1]} takes its scales from your own videos. Pass them as --calib.")
        return recipe

    @abstractmethod
    def plan_layer(self, network: Network) -> PlanLayer:
        """The function that decides how each of this network's linear layers is stored and run."""

    # Memory.

    def layer_bits(self, network: Network, recipe: Recipe) -> dict[str, float]:
        """The bits that a weight of each linear layer is expected to take on the device."""
        plan, bits = self.plan_layer(network), dict[str, float]()
        for name, precision in recipe.resolve(network.linears).items():
            layer = plan(name, precision, inputs := network.matrix(name)[1], True)
            bits[name] = self.loaded_bits(layer)
            if name.startswith("decoder."):
                raised, share = plan(name, "int8", inputs, True), recipe.exempt_share
                if recipe.decoder_bits:
                    share = max(recipe.decoder_bits - layer.bits, 0) / max(raised.bits - layer.bits, 1)
                bits[name] += share * (self.loaded_bits(raised) - bits[name])
        return bits

    def loaded_bits(self, layer: LayerPlan) -> float:
        """The bits of a weight once it is loaded, which may be more than it has on disk."""
        return layer.bits

    def half_cache(self, recipe: Recipe) -> bool:
        """Whether the KV cache is in fp16."""
        return recipe.precisions != {"fp32"}

    @property
    def allocates_whole_cache(self) -> bool:
        """Whether a context costs memory before it is used."""
        return self.on_gpu

    def working_memory(self, memory: WorkingMemory) -> tuple[int, int]:
        """What a prompt takes beside the weights and the cache: the bytes on a GPU, and on its host."""
        return memory.chunk + memory.batch + memory.tokens, memory.staging

    def largest_engine(self, network: Network, stored: Mapping[str, float], recipe: Recipe) -> float:
        """The weights of the largest graph that must be compiled, from each tensor's bytes; or else 0."""
        return 0

    # Speed.

    def kernel(self, layer: LayerPlan, bits: float) -> Kernel:
        """`bits` is the layer's entry of `layer_bits`."""
        if not self.on_gpu:
            return Kernel("int8", layer.packed) if layer.integer or layer.packed else Kernel("fp32")
        native: dict[Precision, Arithmetic] = {"fp32": "fp32", "fp16": "fp16", "w8a8": "int8", "fp8": "fp8"}
        native["nvfp4"] = "fp4"
        return Kernel(native.get(layer.weights, "fp16"), layer.weights not in native)

    # The steps of an export, in their order.

    def require_libraries(self, provider: Checker) -> None:
        """Raises if a library that the export will need is absent, so that no work is wasted."""
        onnx_runtime()
        if provider == "cuda":
            require_cuda()

    @abstractmethod
    def write(self, folder: Path, job: Job) -> Written:
        """Writes the model's files."""

    def self_check(
        self, bundle: Bundle, whole: bool, provider: Checker, progress: Progress
    ) -> tuple[Bundle, Verification]:
        """Replays the golden data. The bundle that comes back may have a changed manifest."""
        return bundle, check_graphs(bundle, whole, provider, progress)

    def compile(self, bundle: Bundle, progress: Progress) -> dict[str, EngineOrigin]:
        """Adds engines to a bundle that has passed its check, if this backend has any."""
        return {}

    def remaining_steps(self, manifest: Manifest) -> list[str]:
        """Lines that tell the user what the self-check has not shown, and how to show it."""
        return []

    @property
    def _refuser(self) -> str:
        return f"The {self.name} backend"

    def _require(self, precision: str, known: Sequence[str]) -> None:
        if precision not in known:
            raise InputError(f"{self._refuser} has no precision {precision!r}. Use {', '.join(known)}.")
