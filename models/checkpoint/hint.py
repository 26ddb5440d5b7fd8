"""`hint.json`: what the paper leaves open. Anything unset is the family's own."""

import json
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PositiveFloat, ValidationError, field_validator

from deixis.errors import InputError, explain
from deixis.models.families.architecture import Gelu, Newline, Pooling
from deixis.runtime.bundle.manifest import Stage
from deixis.runtime.hands.hand import Convention
from deixis.runtime.inputs.pixels import Filter
from deixis.runtime.inputs.sampling import MAX_FRAMES, Spacing
from deixis.runtime.types import Settings
from deixis.text_files import json_fault, read_text, without_comments

HINT = "hint.json"

Target = TypeVar("Target", bound=Settings)
_Side = Annotated[int, Field(gt=0, le=2048)]


class Matched(Settings):
    """What `deixis match` found equal to a sample, and a hash of the settings with which it was."""

    stages: tuple[Stage, ...]
    settings: str


class Hint(Settings):
    tau: float = Field(default=0.5, ge=0, le=1)
    joints: Convention = "camera"
    flatten: Literal["by_joint", "by_axis"] = "by_joint"
    norm: bool | None = None
    norm_eps: PositiveFloat = 1e-5
    gelu: Gelu = "exact"

    frames: int | None = Field(default=None, ge=1, le=MAX_FRAMES)
    spacing: Spacing | None = None
    resolution: tuple[_Side, _Side] | None = None
    """A frame's width and height, for a model that takes any."""
    longest_edge: int | None = Field(default=None, gt=0, le=4096)
    filter: Filter | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    pooling: Pooling | None = None
    newline: Newline | None = None

    question_position: Literal["first", "last"] = "last"
    question_label: str = ""
    frame_label: str | None = None
    system: str | None = None
    opening: str | None = None
    intro: str | None = None
    closing: str | None = None
    follow_up: str | None = Field(default=None, min_length=1)
    frame_open: str | None = None
    photo_open: str | None = None
    frame_close: str | None = None
    hand_open: str | None = None
    hand_close: str | None = None
    options_label: str | None = None
    option: str | None = None
    instruction: str | None = None
    answer_prefix: str | None = None
    answer_letter: str | None = None

    matched: Matched | None = None

    @field_validator(
        "joints",
        "flatten",
        "gelu",
        "spacing",
        "filter",
        "pooling",
        "newline",
        "question_position",
        mode="before",
    )
    @classmethod
    def _as_keyword(cls, value: object) -> object:
        return unicodedata.normalize("NFKC", value).strip(" .").lower() if isinstance(value, str) else value

    @property
    def notes(self) -> list[str]:
        """Text must be the training's, so it is taken as written, and an unseen character is named."""
        odd = [name for name, text in self if isinstance(text, str) and "\N{NO-BREAK SPACE}" in text]
        return [
            f"{name} in hint.json holds a no-break space. If your training had a plain one, retype it."
            for name in odd
        ]

    @property
    def around_frames(self) -> tuple[str, str]:
        """What of the question goes before the frames, and what after."""
        question = self.question_label + "{question}"
        return (question + "\n", "") if self.question_position == "first" else ("", question)

    def label(self, default: str) -> str:
        return default if self.frame_label is None else self.frame_label

    def settle(self, target: type[Target], **own: Any) -> Target:
        """A family's `own` settings, with those given here in their place."""
        given = self.model_dump(include=set(target.model_fields), exclude_none=True)
        return target.model_validate(own | given)


def read_hint(adapter: Path | None, model: Path) -> Hint:
    path = find_hint(adapter, model)
    return Hint() if path is None else read_hint_file(path)


def find_hint(adapter: Path | None, model: Path) -> Path | None:
    """The adapter folder's file, or else the one beside a model that was trained whole."""
    return next((folder / HINT for folder in (adapter, model) if folder and (folder / HINT).exists()), None)


def read_hint_file(path: Path) -> Hint:
    if not path.is_file():
        raise InputError(f"There is no file {path}. See docs/checkpoints.md.")
    try:
        return Hint.model_validate(json.loads(without_comments(read_text(path))))
    except json.JSONDecodeError as error:
        raise json_fault(path, error) from error
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}. See docs/checkpoints.md.") from error
