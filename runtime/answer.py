"""What `ask` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrameReport:
    """What the model was given of one sampled frame."""

    index: int
    time: float
    hand_confidence: float | None
    hand_token: bool
    picture: bool


@dataclass(frozen=True)
class Answer:
    """`letter` and `option_probs` are for multiple choice; `option_probs` sums to 1 over the options."""

    answer: str
    letter: str | None
    option_probs: list[float]
    truncated: bool
    provider: str
    seconds: float
    prompt_tokens: int
    frames: list[FrameReport]
    notes: list[str]
    boxes: list[list[int]]
    """Those in the answer, as left, top, right and bottom in the upright picture's pixels."""
