"""The prompt layout: all the text around the question, the frames and the hand tokens, as data."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from deixis.runtime.inputs.pixels import in_groups
from deixis.runtime.types import Settings

PLACEHOLDER = re.compile(r"\{(\w+)\}")

_CLIP = {"count", "count_words", "duration"}
_FRAME = {"number", "index", "timestamp", "seconds"}
_ALLOWED = {
    "opening": {"system", "question"},
    "intro": _CLIP,
    "frame_open": _FRAME,
    "photo_open": _FRAME,
    "frame_close": _FRAME,
    "hand_open": _FRAME,
    "hand_close": _FRAME,
    "closing": {"question"},
    "follow_up": {"answer", "question"},
    "option": {"letter", "text"},
    "answer_prefix": set[str](),
    "answer_letter": {"letter"},
}

_UNITS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


class PromptLayout(Settings):
    """A prompt is `opening`, `intro`, each frame, each hand after its frame, and `closing`.

    Frames that the encoder takes together are written as one, at their mean time, and then each one's hand.
    Each later turn of a conversation adds `follow_up`, with the last answer and the next question.
    A multiple-choice question is followed by `options_label`, each `option` and the `instruction`. Its
    prompt ends in `answer_prefix`, and the options are scored by the tokens of `answer_letter`.
    """

    system: str = ""
    opening: str
    intro: str = ""
    frame_open: str
    photo_open: str | None = None
    """In place of `frame_open`, if the prompt has a single frame."""
    frame_close: str = ""
    hand_open: str = "\nKeypoint-{number}: "
    hand_close: str = ""
    closing: str
    follow_up: str = ""
    options_label: str = ""
    option: str = "\n{letter}. {text}"
    instruction: str = "\nAnswer with the letter."
    answer_prefix: str = " Answer:"
    answer_letter: str = " {letter}"
    stop_ids: tuple[int, ...]
    video_end: tuple[int, ...] = ()
    """Rows of the embedding table that follow the last frame and its hand."""
    box_scale: PositiveInt | None = None
    """If the model writes boxes: the units in a side of the picture."""
    official: dict[Literal["opening", "closing"], str] = Field(default_factory=dict)
    """Where its authors' evaluation script departs from their training."""

    @model_validator(mode="after")
    def _check_placeholders(self) -> "PromptLayout":
        for field, allowed in _ALLOWED.items():
            for name in PLACEHOLDER.findall(getattr(self, field) or ""):
                if name not in allowed:
                    choices = ", ".join(f"{{{each}}}" for each in sorted(allowed)) or "none"
                    raise ValueError(f"unknown placeholder {{{name}}}; that text takes: {choices}")
        if (self.opening + self.closing).count("{question}") != 1:
            raise ValueError("the prompt must hold {question} exactly once")
        if self.follow_up and PLACEHOLDER.findall(self.follow_up) != ["answer", "question"]:
            raise ValueError("follow_up must hold {answer} and then {question}, once each")
        return self

    @property
    def question_first(self) -> bool:
        return "{question}" in self.opening


def fill(template: str, **values: str) -> str:
    """Braces in the values, and other braces in the template, stay as they are."""
    return PLACEHOLDER.sub(lambda match: values[match[1]], template)


def clip_values(count: int, duration: float) -> dict[str, str]:
    return {
        "count": str(count),
        "count_words": in_words(count),
        "duration": str(timedelta(seconds=int(duration))),
    }


def frame_values(index: int, time: float) -> dict[str, str]:
    minutes, seconds = divmod(int(time), 60)
    times = {"timestamp": f"{minutes:02d}:{seconds:02d}", "seconds": f"{time:.1f}"}
    return {"number": str(index + 1), "index": str(index), **times}


def group_values(times: Sequence[float], size: int) -> list[dict[str, str]]:
    """For each group of `size` frames."""
    return [
        frame_values(index, (each[0] + each[-1]) / 2) for index, each in enumerate(in_groups(times, size))
    ]


def in_words(number: int) -> str:
    """English words for 0 to 999."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        head, joint, rest = _TENS[number // 10 - 2], "-", number % 10
    else:
        head, joint, rest = f"{_UNITS[number // 100]} hundred", " and ", number % 100
    return head + joint + in_words(rest) if rest else head
