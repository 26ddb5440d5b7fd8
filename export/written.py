"""What a backend's writer tells the pipeline."""

from dataclasses import dataclass

from deixis.runtime.manifest import Limits, Shape, TablePlace


@dataclass(frozen=True)
class Written:
    recipe: dict[str, str]
    shape: Shape
    limits: Limits
    bits: dict[str, float]
    """Stored for each weight of the linear layers, scales included, by part."""
    widened: list[str]
    """The layers that would be in fp16 if their values fitted it."""
    table: TablePlace | None = None
    notes: tuple[str, ...] = ()
