"""Recipes: ordered rules from a layer's name to its precision. The first match wins."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from deixis.runtime.manifest import Limits, Precision


@dataclass(frozen=True)
class Recipe:
    """Rules cover linear layers. Norms, positions, the patch embedding and the adapter are always fp32."""

    rules: tuple[tuple[str, Precision], ...]
    limits: Limits

    def resolve(self, layers: Iterable[str]) -> dict[str, Precision]:
        return {name: next(p for pattern, p in self.rules if fnmatchcase(name, pattern)) for name in layers}


def _limits(vision_error: float, logits_error: float, kl: float) -> Limits:
    return Limits(
        vision_error=vision_error,
        token_error=3 * vision_error,
        adapter_error=1e-4,
        logits_error=logits_error,
        kl=kl,
    )


RECIPES: dict[str, Recipe] = {
    "fp32": Recipe((("*", "fp32"),), _limits(1e-3, 1e-3, 1e-6)),
    "fp16": Recipe((("*", "fp16"),), _limits(0.02, 0.02, 1e-3)),
    "int8": Recipe((("*", "int8"),), _limits(0.2, 0.1, 0.05)),
    "fp8": Recipe(
        (
            ("*.fc2", "int8"),
            ("*.down", "int8"),
            ("projector", "int8"),
            ("decoder.head", "int8"),
            ("*", "fp8"),
        ),
        _limits(0.2, 0.3, 0.3),
    ),
    "int4": Recipe(
        (("decoder.*.gate", "int4"), ("decoder.*.up", "int4"), ("decoder.*.o", "int4"), ("*", "int8")),
        _limits(0.2, 0.45, 0.5),
    ),
}
