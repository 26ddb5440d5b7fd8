"""From a recipe to how each linear layer is stored and run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from deixis.calib.quant.quantize import QuantizationScheme
from deixis.calib.quant.smoother import readers
from deixis.calib.recipe import ROUNDS_INPUTS, Choice, Recipe, raised_layers
from deixis.calib.stats.calibration import Calibration
from deixis.calib.stats.ranges import Range
from deixis.models.families.architecture import Network
from deixis.runtime.bundle.manifest import Precision

FloatType = type[np.float32] | type[np.float16]
_BITS = {"fp32": 32, "fp16": 16, "int8": 8, "w8a8": 8, "fp8": 8, "int4": 4, "nvfp4": 4}


@dataclass(frozen=True)
class LayerPlan:
    weights: Precision
    compute: FloatType
    block: int | None = None
    """The inputs that share a scale, which is in fp16, or fp8 for NVFP4. With none, each output has one."""
    smooth: bool = False
    integer: bool = False
    """Laid out for ONNX Runtime's int8 arithmetic on a CPU."""
    gptq: bool = False
    packed: bool = False
    """Laid out for ONNX Runtime's MatMulNBits."""
    mix: int = 1
    """The size of the Hadamard matrix that its inputs go through."""

    @property
    def quantized(self) -> bool:
        return self.weights not in ("fp32", "fp16")

    @property
    def bits(self) -> float:
        """For each weight, with its share of a block's scale."""
        return _BITS[self.weights] + (
            (8 if self.weights == "nvfp4" else 16) / self.block if self.block else 0
        )

    @property
    def scheme(self) -> QuantizationScheme:
        """Seven bits for a CPU: without VNNI, x86 sums pairs of products in 16 bits, and eight saturate."""
        bits, scale_type = _BITS[self.weights] - self.integer, np.float16 if self.block else self.compute
        return QuantizationScheme(
            bits,
            self.block,
            np.float32 if self.weights == "nvfp4" else scale_type,
            self.smooth,
            floating=self.weights in ("fp8", "nvfp4"),
            mix=self.mix,
            rounds_inputs=self.weights in ROUNDS_INPUTS,
        )

    def __str__(self) -> str:
        extras = [
            ("fp8 activations", self.weights == "fp8"),
            ("fp4 activations", self.weights == "nvfp4"),
            ("static int8 activations", self.weights == "w8a8"),
            ("fp16 activations", self.weights in ("int8", "int4") and self.compute is np.float16),
            (f"blocks of {self.block}" if self.block else "per channel", self.quantized),
            (f"Hadamard of {self.mix}", self.mix > 1),
            ("smoothed", self.smooth),
            ("GPTQ", self.gptq),
        ]
        return ", ".join([self.weights, *(text for text, holds in extras if holds)])


PlanLayer = Callable[[str, Precision, int, bool], LayerPlan]
"""From a layer's name, its precision, its number of inputs, and whether its values fit fp16."""


def plan_layers(
    network: Network,
    recipe: Recipe,
    plan_layer: PlanLayer,
    ranges: Mapping[str, Range],
    calibration: Calibration | None,
) -> dict[str, LayerPlan]:
    """With a `calibration`, the decoder's layers are rounded here, and ranked if the recipe asks for that."""

    def plan_at(name: str, precision: Precision) -> LayerPlan:
        plan = plan_layer(name, precision, network.matrix(name)[1], ranges[name].fits_half)
        return replace(plan, gptq=calibration is not None and plan.quantized and name.startswith("decoder."))

    plan = {name: plan_at(name, precision) for name, precision in recipe.resolve(network.linears).items()}
    if calibration is None:
        return plan
    if recipe.decoder_bits is None and not recipe.exempt_share:
        calibration.prepare({name: [each.scheme] for name, each in plan.items() if each.gptq})
        return plan
    pairs = {name: (each, plan_at(name, "int8")) for name, each in plan.items() if each.gptq}
    effects = calibration.prepare({name: [each.scheme for each in pair] for name, pair in pairs.items()})
    sizes = {name: float(np.prod(network.matrix(name))) for name in pairs}

    def bits(name: str, each: LayerPlan) -> float:
        """The smoothing of a norm's readers is stored in that norm."""
        outputs, inputs = network.matrix(name)
        scales = 0 if each.block else np.finfo(each.compute).bits * outputs
        biases = 32 * outputs * (network.path(f"{name}.bias") is not None)
        own_factors = each.smooth and len(readers(name)) == 1 and name != "decoder.head"
        return each.bits * sizes[name] + scales + biases + 32 * inputs * own_factors

    if recipe.decoder_bits is not None:
        costs = {name: [bits(name, each) for each in pair] for name, pair in pairs.items()}
        budget = recipe.decoder_bits * sum(sizes.values())
    else:
        costs = {name: [0, sizes[name]] for name in pairs if plan[name].scheme.rounds_inputs}
        budget = recipe.exempt_share * sum(sizes[name] for name in costs)
    choices = {
        name: (Choice(low, effects[name][0]), Choice(high, effects[name][1]))
        for name, (low, high) in costs.items()
    }
    return plan | {name: pairs[name][1] for name in raised_layers(choices, budget)}
