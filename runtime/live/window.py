"""The ring of encoded frames, and its prefill ahead of the question.

A full window drops its older half at once. Positions and labels then start again, so its cache is of no more
use. With a second lane, that newer half is already prefilled there, and no question waits for a rebuild.
Either way a frame is prefilled twice in its life.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deixis.runtime.answerer import Answerer
from deixis.runtime.backends.runner import Runner
from deixis.runtime.hands.gate import Gate
from deixis.runtime.lane import Lane
from deixis.runtime.prompt import Ids, Question, Slot
from deixis.runtime.shots import Shot
from deixis.runtime.types import Floats

_SERIALS = itertools.count(1)
"""Shared by all windows, so that no two frames ever have one key."""
_ANY = Question("?")


@dataclass(frozen=True, eq=False)
class Entry:
    shot: Shot
    rows: Floats
    """Its visual tokens, and then its hand token if it has one."""
    serial: int
    arrived: float


@dataclass(frozen=True, eq=False)
class _Prompt:
    """`keys` are the ids, with each frame's rows as its negated serial. `ahead` needs no question."""

    keys: Ids
    entries: Sequence[Entry]
    ahead: int


class Window:
    def __init__(self, model: Answerer, frames: int, gate: Gate) -> None:
        self._model, self._prompter, self.size, self.gate = model, model.prompter.live(), frames, gate
        self._frames_first = not self._prompter.layout.question_first
        self._hop = (frames + 1) // 2 if self._frames_first else 1
        self.entries: tuple[Entry, ...] = ()
        self.slides = 0
        model.check_fits(self._prompter.build(_ANY, [Slot(0, model.hands.adapter)] * frames, 0), frames)

    @property
    def wants_two_lanes(self) -> bool:
        return self._frames_first and self.size > 1

    def add(self, shot: Shot, visual: Floats, arrived: float = 0) -> None:
        model = self._model
        hands = (
            [model.runner.encode_hand(shot.hand.joints)]
            if shot.hand and model.has_token(shot, self.gate)
            else []
        )
        full = len(self.entries) == self.size
        entry = Entry(shot, np.vstack([visual, *hands]), next(_SERIALS), arrived)
        self.entries, self.slides = (*self.entries[self._hop * full :], entry), self.slides + full

    def work(self) -> bool:
        """Prefills about one frame, of this window or else of the next. False if both are done."""
        lanes = list(self._model.lanes)
        for entries in (self.entries, self.entries[self._hop :])[: len(lanes) * self._frames_first]:
            if not entries:
                break
            prompt = self._prompt(entries, _ANY)
            lanes.remove(lane := self._best(lanes, prompt))
            if (done := lane.shared(prompt.keys[: prompt.ahead])) < prompt.ahead:
                next_frame = prompt.keys[done:][prompt.keys[done:] < 0][0]
                self._extend(lane, prompt, done, int(np.flatnonzero(prompt.keys == next_frame)[-1]) + 1)
                return True
        return False

    def prefill(self, question: Question) -> tuple[Floats, Runner, int]:
        """The first token's logits, the runner that holds the prompt, and the prompt's length."""
        prompt = self._prompt(self.entries, question)
        self._model.check_fits(prompt.keys, len(self.entries))
        lane = self._best(self._model.lanes, prompt)
        if (done := lane.shared(prompt.keys[: prompt.ahead])) < prompt.ahead:
            self._extend(lane, prompt, done, prompt.ahead)
        # Always from the same place, so that not even rounding depends on the question before.
        return self._extend(lane, prompt, prompt.ahead, len(prompt.keys)), lane.runner, len(prompt.keys)

    def _prompt(self, entries: Sequence[Entry], question: Question) -> _Prompt:
        """That of a clip which starts at the first of `entries`."""
        start, end = entries[0].shot.time, entries[-1].shot.time
        slots = [Slot(e.shot.time - start, self._model.has_token(e.shot, self.gate)) for e in entries]
        keys = self._prompter.build(question, slots, end - start)
        places = np.flatnonzero(keys < 0)
        keys[places] = np.repeat([-e.serial for e in entries], [len(e.rows) for e in entries])
        return _Prompt(keys, entries, int(places[-1]) + 1 if self._frames_first else 0)

    def _best(self, lanes: Sequence[Lane], prompt: _Prompt) -> Lane:
        return max(lanes, key=lambda lane: lane.shared(prompt.keys[: prompt.ahead]))

    def _extend(self, lane: Lane, prompt: _Prompt, start: int, stop: int) -> Floats:
        self._model.release()
        return lane.extend(prompt.keys[:stop], start, self._rows(prompt, start, stop))

    def _rows(self, prompt: _Prompt, start: int, stop: int) -> Floats:
        keys = prompt.keys[start:stop]
        rows = self._model.table[np.maximum(keys, 0)].astype(np.float32)
        for entry in prompt.entries:
            if (here := keys == -entry.serial).any():
                skipped = int((prompt.keys[:start] == -entry.serial).sum())
                rows[here] = entry.rows[skipped : skipped + here.sum()]
        return rows
