"""Tokenize a question and interleave it with frames and hand tokens."""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from deixis.errors import InputError
from deixis.runtime.inputs.layout import (
    PLACEHOLDER,
    PromptLayout,
    clip_values,
    fill,
    frame_values,
    group_values,
)
from deixis.runtime.types import Floats, Table

VISUAL = -1
HAND = -2
"""Stand in a prompt's ids where the embedding comes from the vision encoder or the keypoint adapter."""

MAX_QUESTION_CHARACTERS = 200_000

Ids = NDArray[np.int64]
Tokens = TypeVar("Tokens")


@dataclass(frozen=True)
class Turn:
    """A question that was asked, and its answer. For multiple choice, that is the chosen option's text."""

    question: "Question"
    answer: str


@dataclass(frozen=True)
class Question:
    text: str
    options: tuple[str, ...] = ()
    earlier: tuple[Turn, ...] = ()
    """The conversation that it continues, oldest first."""

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise InputError('The question is empty. Ask something, such as "What is this?".')
        if len(self.options) == 1 or len(self.options) > len(ascii_uppercase):
            raise InputError(f"A multiple-choice question takes 2 to 26 options, not {len(self.options)}.")
        if not all(option.strip() for option in self.options):
            raise InputError("An option is empty. Give each option its text.")
        whole = self.text + "".join(self.options)
        if len(whole) > MAX_QUESTION_CHARACTERS:
            raise InputError(f"The question is over {MAX_QUESTION_CHARACTERS:,} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", whole + "".join(turn.answer for turn in self.earlier)):
            raise InputError("The question is not valid Unicode. Set the terminal's encoding to UTF-8.")

    @property
    def letters(self) -> str:
        return ascii_uppercase[: len(self.options)]


@dataclass(frozen=True)
class Slot:
    """One frame's place in a prompt."""

    time: float
    hand: bool


class Prompter:
    """Builds prompts whose ids equal those of tokenizing the whole text at once.

    Only the layout can write a special token: in a question, `<image>` is seven characters.
    """

    def __init__(
        self, layout: PromptLayout, tokenizer_json: str, tokens_per_frame: int, group: int = 1
    ) -> None:
        """`group` frames share their visual tokens."""
        self.layout, self.group = layout, group
        self._tokens_per_frame = tokens_per_frame
        self._tokenizer = _parsed(tokenizer_json)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._split = re.compile("(" + "|".join([*map(re.escape, longest_first), "(?!)"]) + ")").split

    def build(self, question: Question, slots: Sequence[Slot], duration: float) -> Ids:
        ids: list[int] = []
        text = ""
        for piece in self._pieces(question, slots, duration):
            if isinstance(piece, str):
                text += piece  # Joined first, since a token can span the layout's text and the user's.
            else:
                ids += self.encode(text) + piece
                text = ""
        return np.array(ids + self.encode(text), np.int64)

    def official(self) -> "Prompter":
        """With the prompt of the model's official evaluation, where that is not its training's."""
        return self._changed(**{str(key): text for key, text in self.layout.official.items()})

    def live(self) -> "Prompter":
        """Without an intro that tells of the whole clip, if that would keep frames from being prefilled."""
        layout = self.layout
        return (
            self._changed(intro="")
            if PLACEHOLDER.search(layout.intro) and not layout.question_first
            else self
        )

    def _changed(self, **texts: str) -> "Prompter":
        other = copy(self)
        other.layout = self.layout.model_copy(update=texts)
        return other

    def letter_ids(self, question: Question) -> list[int]:
        mapped = [fill(self.layout.answer_letter, letter=letter) for letter in question.letters]
        tokens = [self.encode(each) for each in mapped]
        for each, ids in zip(mapped, tokens, strict=True):
            if len(ids) != 1:
                raise InputError(f"{each!r} is not one token for this model. Set answer_letter in hint.json.")
        return [ids[0] for ids in tokens]

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def _pieces(
        self, question: Question, slots: Sequence[Slot], duration: float
    ) -> Iterator[str | list[int]]:
        layout, questions = self.layout, [*(turn.question for turn in question.earlier), question]
        asked = self._asked(questions[0])
        yield from self._render(layout.opening, system=layout.system, question=asked)
        yield from self._render(layout.intro, **clip_values(len(slots), duration))
        opener = layout.frame_open if len(slots) > 1 or layout.photo_open is None else layout.photo_open
        for number, shared in enumerate(group_values([slot.time for slot in slots], self.group)):
            yield from self._render(opener, **shared)
            yield [VISUAL] * self._tokens_per_frame
            yield from self._render(layout.frame_close, **shared)
            for index, slot in enumerate(slots[(first := number * self.group) : first + self.group], first):
                if slot.hand:
                    yield from self._render(layout.hand_open, **(values := frame_values(index, slot.time)))
                    yield [HAND]
                    yield from self._render(layout.hand_close, **values)
        if layout.video_end:
            yield list(layout.video_end)
        yield from self._render(layout.closing, question=asked)
        for turn, following in zip(question.earlier, questions[1:], strict=True):
            yield from self._render(
                layout.follow_up, answer=self._said(turn), question=self._asked(following)
            )
        if question.options:
            yield from self._render(layout.answer_prefix)

    def _asked(self, question: Question) -> str:
        layout, pairs = self.layout, zip(question.letters, question.options, strict=True)
        options = "".join(fill(layout.option, letter=letter, text=option) for letter, option in pairs)
        return question.text + (layout.options_label + options + layout.instruction if options else "")

    def _said(self, turn: Turn) -> str:
        """A choice is given as the model would write it, and then in words, for a follow-up to refer to."""
        if turn.answer not in turn.question.options:
            return turn.answer
        letter = turn.question.letters[turn.question.options.index(turn.answer)]
        written = self.layout.answer_prefix + fill(self.layout.answer_letter, letter=letter)
        return f"{written}. {turn.answer}".strip()

    def _render(self, template: str, **values: str) -> Iterator[str | list[int]]:
        for position, part in enumerate(self._split(template)):
            yield [self._special[part]] if position % 2 else fill(part, **values)


@lru_cache(maxsize=1)
def _parsed(tokenizer_json: str) -> Tokenizer:
    """Parsing takes a tenth of a second or more, and an export or a match builds many prompters."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def interleave(ids: Ids, frames: Sequence[Tokens], hands: Sequence[Tokens]) -> list[int | Tokens]:
    """The text's ids, with each frame and each hand in the place of its markers."""
    visual, hand = np.flatnonzero(ids == VISUAL), np.flatnonzero(ids == HAND)
    starts = visual[:: len(visual) // len(frames)] if len(frames) else visual
    places = dict(zip(starts.tolist(), frames, strict=True)) | dict(zip(hand.tolist(), hands, strict=True))
    text = np.flatnonzero(ids >= 0)
    segments: dict[int, int | Tokens] = {
        **dict(zip(text.tolist(), ids[text].tolist(), strict=True)),
        **places,
    }
    return [segments[at] for at in sorted(segments)]


def embed(ids: Ids, table: Table, visual: Sequence[Floats], hands: Sequence[Floats]) -> Floats:
    """A whole prompt's rows on the host, for work on the full-precision model."""
    segments = interleave(ids, visual, hands)
    return np.vstack(
        [table[[each]] if isinstance(each, int) else each for each in segments], dtype=np.float32
    )
