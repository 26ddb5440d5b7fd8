"""A device as data: one TOML file each."""

from pathlib import Path
from typing import Annotated, Literal, get_args

import psutil
import tomli
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from deixis.errors import InputError, explain
from deixis.text_files import read_text

GB = 2**30
"""Memory is sold, and planned, in units of 2³⁰ bytes."""

RTX_TARGETS = (80, 86, 89, 120, 121)
"""TensorRT for RTX compiles for these without a GPU. Any other GPU builds its own engines."""

Arithmetic = Literal["fp32", "fp16", "int8", "fp8", "fp4"]
"""From the widest to the narrowest."""

_JETSONS = (87, 110)
_FOLDER = Path(__file__).parent


class Device(BaseModel):
    """`sm` is the compute capability without its dot; a CPU has none."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    title: str = ""
    sm: int | None = Field(default=None, ge=75, le=999)
    memory_gb: float = Field(gt=0, le=4096)
    unified: bool = False
    reserved_gb: float = Field(default=1, ge=0)
    bandwidth_gbs: float | None = Field(default=None, gt=0, le=100_000)
    """In 10⁹ bytes a second."""
    tops: dict[Arithmetic, Annotated[float, Field(gt=0, le=100_000)]] = {}
    """The peak of dense arithmetic, in 10¹² operations a second."""
    sources: dict[str, str] = {}

    @field_validator("sm", mode="before")
    @classmethod
    def _has_no_dot(cls, value: object) -> object:
        if isinstance(value, float) or "." in str(value):
            raise ValueError("write a whole number, such as 87 for compute capability 8.7")
        return value

    @model_validator(mode="after")
    def _has_both_rates(self) -> "Device":
        if (self.bandwidth_gbs is None) != (not self.tops):
            raise ValueError("an estimate of speed needs both bandwidth_gbs and tops; give both or neither")
        if self.tops and "fp32" not in self.tops:
            raise ValueError("tops needs fp32, which stands in for any rate that you leave out")
        return self

    def rate(self, arithmetic: Arithmetic) -> float:
        """In operations a second. Without a rate of its own, a type has that of the next wider one."""
        order = get_args(Arithmetic)
        return 1e12 * next(
            self.tops[each] for each in order[order.index(arithmetic) :: -1] if each in self.tops
        )

    @property
    def runs_tensorrt(self) -> bool:
        """An RTX 20 doesn't."""
        return self.sm is not None and self.sm >= 80

    @property
    def compiles_ahead(self) -> bool:
        return self.sm in RTX_TARGETS


def gpu_precisions(sm: int) -> tuple[str, ...]:
    """Quantized weights need Ampere, fp8 needs Ada, and NVFP4 needs Blackwell."""
    since = {"fp32": 0, "fp16": 0, "int8": 80, "w8a8": 80, "int4": 80, "fp8": 89, "nvfp4": 100}
    return tuple(precision for precision, first in since.items() if sm >= first)


def device_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def read_device(name: str | Path) -> Device:
    """A built-in profile by its name, or your own by its path."""
    path = _FOLDER / f"{str(name).lower()}.toml" if str(name).lower() in device_names() else Path(name)
    if not path.is_file():
        raise InputError(
            f"There is no device {name}. Name a TOML file, or one of: {', '.join(device_names())}."
        )
    try:
        fields = tomli.loads(read_text(path).replace("\N{NO-BREAK SPACE}", " "))
        if (
            "sm" not in fields
            and ("memory_gb" not in fields or fields.get("unified"))
            and path.parent != _FOLDER
        ):
            raise InputError(
                f"{path} describes no device. Give a GPU its sm and memory_gb, or a CPU only its memory_gb. "
                "This machine's CPU is --device cpu."
            )
        own = {"memory_gb": psutil.virtual_memory().total / GB}
        if "sm" in fields:
            own = {"unified": str(fields["sm"]) in map(str, _JETSONS)}
        return Device.model_validate({"name": path.stem, **own, **fields})
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}. See docs/devices.md.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}. See docs/devices.md.") from error
