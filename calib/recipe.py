"""Recipes: ordered rules from a layer's name to its precision. The first match wins."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from deixis.errors import InputError
from deixis.runtime.bundle.manifest import Limits, Precision

Rules = tuple[tuple[str, Precision], ...]


def _limits(vision_error: float, logits_error: float, kl: float) -> Limits:
    return Limits(
        vision_error=vision_error,
        token_error=3 * vision_error,
        adapter_error=1e-4,
        logits_error=logits_error,
        kl=kl,
    )


LIMITS: dict[Precision, Limits] = {
    "fp32": _limits(1e-3, 1e-3, 1e-6),
    "fp16": _limits(0.02, 0.02, 1e-3),
    "int8": _limits(0.2, 0.1, 0.05),
    "w8a8": _limits(0.2, 0.3, 0.3),
    "fp8": _limits(0.2, 0.3, 0.3),
    "int4": _limits(0.2, 0.45, 0.5),
    "nvfp4": _limits(0.2, 0.45, 0.5),
}
"""From the tightest to the loosest."""
ROUNDS_INPUTS = ("w8a8", "fp8", "nvfp4")
NEEDS_CALIBRATION = ("w8a8", "nvfp4")


@dataclass(frozen=True)
class Recipe:
    """Rules cover linear layers. Norms, positions, the patch embedding and the adapter are always fp32."""

    name: str
    rules: Rules
    limits: Limits
    decoder_bits: float | None = None
    """If set, the decoder's layers are ranked, and go from int4 to int8 until it has this many a weight."""
    exempt_share: float = 0
    """Of the decoder's arithmetic. Within it, the layers that lose most by rounded inputs go to int8."""

    def resolve(self, layers: Collection[str]) -> dict[str, Precision]:
        found = {name: [p for pattern, p in self.rules if fnmatchcase(name, pattern)] for name in layers}
        if unmatched := [name for name in found if not found[name]]:
            raise InputError(f'No rule of the recipe matches {unmatched[0]}. End it with "*" = "int8".')
        return {name: each[0] for name, each in found.items()}

    def require_each_rule_used(self, layers: Collection[str]) -> None:
        """A misspelt or shadowed rule would change nothing, unseen."""
        left = set(layers)
        for pattern, _ in self.rules:
            if not (matched := {name for name in layers if fnmatchcase(name, pattern)}):
                some = ", ".join(list(layers)[:: -(-len(layers) // 4)])
                raise InputError(f"The recipe's {pattern!r} matches no layer. They are named like {some}.")
            if not matched & left and pattern != "*":
                raise InputError(
                    f"The recipe's {pattern!r} comes after rules that take its layers. Move it up."
                )
            left -= matched

    def quantizes_decoder(self, layers: Collection[str]) -> bool:
        resolved = self.resolve(layers)
        return any(resolved[name] not in ("fp32", "fp16") for name in layers if name.startswith("decoder."))

    @property
    def precisions(self) -> set[Precision]:
        return {precision for _, precision in self.rules}


def recipe_of(name: str, rules: Rules, decoder_bits: float | None = None) -> Recipe:
    """With the limits of its coarsest precision."""
    used = {precision for _, precision in rules}
    return Recipe(name, rules, [LIMITS[each] for each in LIMITS if each in used][-1], decoder_bits)


class Choice(NamedTuple):
    """A layer at one precision: its cost, such as its bits, and the KL that it is expected to cause."""

    cost: float
    effect: float


def raised_layers(choices: Mapping[str, tuple[Choice, Choice]], budget: float) -> set[str]:
    """Those that take their second, larger choice, by the error that it saves for its cost."""

    def gain(name: str) -> float:
        small, large = choices[name]
        return (small.effect - large.effect) / max(large.cost - small.cost, 1)

    raised, spare = set[str](), budget - sum(small.cost for small, _ in choices.values())
    for name in sorted(choices, key=gain, reverse=True):
        if (cost := choices[name][1].cost - choices[name][0].cost) <= spare:
            raised.add(name)
            spare -= cost
    return raised


def ranked_recipe(name: str, decoder_bits: float) -> Recipe:
    return recipe_of(name, (("decoder.*", "int4"), ("*", "int8")), decoder_bits)


def _exempting(name: str, *rules: tuple[str, Precision]) -> Recipe:
    return replace(recipe_of(name, (*_SELDOM_RUN, *rules)), exempt_share=0.05)


_SELDOM_RUN: Rules = (("projector*", "int8"), ("decoder.head", "int8"))
"""They do under 1% of a clip's arithmetic."""
STATIC_VISION: Rules = (("vision.*", "w8a8"),)
_PLAIN_INT4: Rules = (("decoder.*.gate", "int4"), ("decoder.*.up", "int4"), ("decoder.*.o", "int4"))

RECIPES = {
    "fp32": recipe_of("fp32", (("*", "fp32"),)),
    "fp16": recipe_of("fp16", (("*", "fp16"),)),
    "int8": recipe_of("int8", (("*", "int8"),)),
    "w8a8": _exempting("w8a8", ("*", "w8a8")),
    # With no calibration, nothing tells which of those layers have inputs too uneven for one scale.
    "fp8": recipe_of("fp8", (("*.fc2", "int8"), ("*.down", "int8"), *_SELDOM_RUN, ("*", "fp8"))),
    "int4": recipe_of("int4", (*_PLAIN_INT4, ("*", "int8"))),
    "nvfp4": _exempting("nvfp4", *STATIC_VISION, ("*", "nvfp4")),
}
CALIBRATED_RECIPES = RECIPES | {"fp8": _exempting("fp8", ("*", "fp8")), "int4": ranked_recipe("int4", 4.6)}
