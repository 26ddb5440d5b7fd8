"""Push frames, and ask at any time."""

import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from deixis.errors import InputError
from deixis.runtime.backends.runner import Interrupted
from deixis.runtime.generate.answer import (
    MAX_TOKENS,
    FrameReport,
    LiveAnswer,
    OnText,
    check_max_tokens,
    notes_on,
    notes_on_turns,
)
from deixis.runtime.generate.prefix_cache import PrefixCache
from deixis.runtime.generate.worker import Reply
from deixis.runtime.hands.conventions import require_convention
from deixis.runtime.hands.gate import Drop, Gate
from deixis.runtime.hands.hand import Hand, HandSource
from deixis.runtime.hands.pointing import Pointing, pointing_of
from deixis.runtime.inputs.gesture import Cue, check_cue, close_up, notes_on_gesture, pointing_at, with_arrow
from deixis.runtime.inputs.prompt import Question, Turn
from deixis.runtime.inputs.reuse import Reuser
from deixis.runtime.inputs.sampled_clip import sample_frame
from deixis.runtime.live.intake import Arrival, Intake
from deixis.runtime.live.window import Entry, Window
from deixis.runtime.media.clip import MAX_PIXELS, Frame
from deixis.runtime.model import Model
from deixis.runtime.types import Picture

RATE = 4.0
STALE_AFTER = 3.0
MAX_TURNS = 8
"""A conversation follows the frames, so each new frame has it prefilled again. This bounds that work."""


@dataclass(frozen=True)
class Status:
    """`untracked` frames came too fast for the hand tracker, and `dropped` samples too fast for the model."""

    pushed: int
    untracked: int
    encoded: int
    dropped: int
    slides: int
    frames: list[FrameReport]
    tracked: int | None
    """The number of the newest frame that the tracker has seen."""
    hand: Hand | None
    pointing: Pointing | None
    """Of that frame and its hand, whatever the hand's confidence."""
    restarts: int
    age: float | None
    stale: bool
    seconds: dict[str, float]
    """Spent so far in each stage."""


class Session:
    """`rate` is the most frames a second that go to the model, and `frames` the most in its window.

    `one_cache` saves a second KV cache, and a question may then wait for the window to be rebuilt.
    `pointing` shows the gesture in the pictures themselves.
    A model may have several sessions. It prefills ahead for the one that last asked.
    """

    def __init__(
        self,
        model: Model,
        *,
        frames: int | None = None,
        rate: float = RATE,
        tau: float | None = None,
        drop: Drop = "hand",
        pointing: Cue | None = None,
        tracker: HandSource | None = None,
        stale_after: float = STALE_AFTER,
        one_cache: bool = False,
    ) -> None:
        if not (0 < rate <= 1000 and stale_after > 0):
            raise InputError(
                f"--rate must be over 0 and up to 1000, and stale_after over 0: {rate}, {stale_after}."
            )
        check_cue(pointing, has_hands=True)  # They may come with each frame.
        self._model, self._stale_after, self._cue = model, stale_after, pointing
        self.gate = gate = Gate(model.hands.tau if tau is None else tau, drop)
        self._window = Window(model, model.sampling.with_frames(frames).frames, gate)
        self.size = self._window.size
        self._encode = Reuser(lambda picture: model.runner.encode_frames([picture])[0], model.reuse)
        self._own_tracker = tracker is not None
        self._estimator = model.live_estimator() if tracker is None and model.hands.estimator else None
        track = self._estimator.glance if self._estimator else tracker.detect if tracker else None
        self._had_hands = track is not None
        self._intake = Intake(track, rate, gate.keeps_picture, partial(model.worker.wake, self), self._fail)
        self._turns: list[Turn] = []
        self._replies: weakref.WeakSet[Reply[LiveAnswer]] = weakref.WeakSet()
        self._error: Exception | None = None
        self._pushed = self._encoded = self._epoch = self._window_epoch = 0
        self._last_time, self._seconds = -math.inf, {"vision": 0.0, "prefill": 0.0}
        if self._window.wants_two_caches and not one_cache and len(model.caches) == 1:
            with model.worker.turn():
                model.caches[1:] = [PrefixCache(model.runner.new_sequence())]

    @property
    def sound(self) -> bool:
        """False once it is closed, or has failed."""
        return self._error is None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def push(
        self, picture: Picture, timestamp: float | None = None, hands: Sequence[Hand] | None = None
    ) -> None:
        """Returns at once. `picture` is upright RGB, and is copied. `hands` take the tracker's place.

        `timestamp` is in seconds, and by default the time of the call. Going back restarts the window.
        """
        self._require_sound()
        picture, now = np.array(picture, order="C"), time.monotonic()
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not 0 < picture.size <= 3 * MAX_PIXELS:
            raise InputError(
                f"A frame is height × width × 3 of uint8, up to 80 megapixels, "
                f"not {picture.shape} of {picture.dtype}."
            )
        if not math.isfinite(stamp := now if timestamp is None else float(timestamp)):
            raise InputError(f"A timestamp is a finite number of seconds, not {timestamp}.")
        if not all(isinstance(hand, Hand) for hand in hands or ()):
            raise InputError("hands must be a list of deixis.runtime.hands.hand.Hand.")
        require_convention(filter(self.gate.passes, hands or ()), self._model.hands.accepted, "These joints")
        if stamp < self._last_time:
            self.restart()
        self._last_time, self._had_hands = stamp, self._had_hands or hands is not None
        frame, self._pushed = Frame(self._pushed, stamp, 0, lambda: picture), self._pushed + 1
        self._intake.put(Arrival(frame, now, self._epoch, None if hands is None else tuple(hands)))

    def restart(self) -> None:
        """Empties the window and the conversation. No later answer is about an earlier frame."""
        self._epoch += 1
        self.forget()

    def forget(self) -> None:
        """Starts a new conversation, about the same frames."""
        self._turns = []

    def ask(
        self, question: str, options: Sequence[str] = (), *, max_tokens: int = MAX_TOKENS
    ) -> Reply[LiveAnswer]:
        """Returns at once. The question continues the conversation, and goes ahead of all work on frames."""
        self._require_sound()
        check_max_tokens(max_tokens)
        job = partial(
            self._answer, Question(question, tuple(options)), self._turns, max_tokens, time.monotonic()
        )
        self._replies.add(reply := self._model.worker.submit(job, urgent=True))
        return reply

    def wait(self, timeout: float | None = None) -> bool:
        """Until all that was pushed has been dealt with. False if `timeout` came first."""
        idle = self._intake.wait(timeout) and self._model.worker.wait(timeout)
        self._require_sound()
        return idle

    def status(self) -> Status:
        entries, intake = self._entries(), self._intake
        age = time.monotonic() - entries[-1].arrived if entries else None
        latest = latest if (latest := intake.latest) and latest.epoch == self._epoch else None
        return Status(
            pushed=self._pushed,
            untracked=intake.untracked,
            encoded=self._encoded,
            dropped=intake.dropped,
            slides=self._window.slides,
            frames=[self._model.report(entry.sample, self.gate) for entry in entries],
            tracked=latest.frame.index if latest else None,
            hand=latest.hand if latest else None,
            pointing=pointing_of(latest.hand, latest.frame.size, latest.frame.time) if latest else None,
            restarts=self._epoch,
            age=age,
            stale=age is not None and age > self._stale_after,
            seconds={"hands": intake.seconds, **self._seconds},
        )

    def close(self) -> None:
        """Cancels its questions and lets go of its frames. The model's step in progress ends by itself."""
        self._fail(InputError("This session is closed."))
        for reply in list(self._replies):
            reply.cancel()
        self._intake.wait()
        self._intake.take()
        self._window.clear()
        self._intake.latest = None

    def cache(self) -> PrefixCache | None:
        return self._window.cache()

    def work(self) -> bool:
        """For the model's worker. The window is brought up to date before it takes another frame."""
        worker = self._model.worker
        if self._error is not None:
            return False
        try:
            if worker.front is None or not worker.front.sound:
                worker.front = self
            if worker.front is self and self._prefill_next():
                return True
            current = worker.front is self and self._window_epoch == self._epoch
            with worker.interruptible(self._is_fresh):
                if self._encode_next():
                    return True
            turns = self._turns
            with worker.interruptible(lambda: self._turns is not turns):  # Once they are forgotten.
                return current and self._window.work_on(turns)
        except Interrupted:
            raise
        except Exception as error:  # It is raised again in the thread that pushes or asks.
            self._fail(error)
            return False

    def _entries(self) -> tuple[Entry, ...]:
        """The window's, unless they are from before a restart."""
        return self._window.entries if self._window_epoch == self._epoch else ()

    def _is_fresh(self) -> bool:
        """Questions interrupt only while this holds, so that a run of them can't keep every new frame out."""
        entries = self._entries()
        return bool(entries) and time.monotonic() - entries[-1].arrived <= min(self._stale_after, STALE_AFTER)

    def _prefill_next(self) -> bool:
        """A question needs this window's prefill, so it waits for that. It interrupts the next window's."""
        started = time.perf_counter()
        if not (worked := self._window.work()):
            with self._model.worker.interruptible(self._is_fresh):
                worked = self._window.work(after_slide=True)
        self._seconds["prefill"] += time.perf_counter() - started
        return worked

    def _encode_next(self) -> bool:
        if (arrival := self._intake.take()) is None:
            return False
        if arrival.epoch != self._epoch:
            return True
        model, started = self._model, time.perf_counter()
        if self._own_tracker and arrival.hand and self.gate.passes(arrival.hand):
            require_convention([arrival.hand], model.hands.accepted, "The tracker's joints")
        if self._estimator and arrival.hand and self.gate.passes(arrival.hand):
            arrival = replace(arrival, hands=self._estimator.finish([arrival.hand]))
        sample, closer = sample_frame(arrival.frame, model.pixels, arrival.hand, arrival.speed), None
        if self._cue == "arrow":
            sample = with_arrow(sample, self.gate)
        elif self._cue == "zoom" and self.gate.passes(sample.hand):
            closer = close_up(sample, arrival.frame.picture, model.pixels)
        if arrival.epoch != self._window_epoch:
            self._window.clear()
            self._window_epoch = arrival.epoch
        try:
            visual = None if (picture := self._window.picture_for(sample)) is None else self._encode(picture)
        except Interrupted:
            self._intake.put_back(arrival)
            raise
        self._window.add(sample, visual, arrival.arrived, closer)
        if not self.sound:  # It was closed during this step.
            self._window.clear()
        model.runner.wait()
        self._encoded += 1
        self._seconds["vision"] += time.perf_counter() - started
        return True

    def _answer(
        self, question: Question, turns: list[Turn], max_tokens: int, asked: float, on_text: OnText
    ) -> LiveAnswer:
        model, status = self._model, self.status()
        model.worker.front = self
        if not status.frames:
            self._intake.wait(1)
        if (status.stale or not status.frames) and self._intake.peek():
            self._encode_next()  # Better late than about the wrong moment.
        self._require_sound()
        if not (status := self.status()).frames:
            what = "frame" if self.gate.drop == "hand" else f"frame with a hand at τ = {self.gate.tau:g}"
            since = "since the restart" if self._epoch else "yet"
            raise InputError(f"No {what} has come {since}, so there is nothing to ask about.")
        entries = self._window.entries
        continued = self._window.fitted(replace(question, earlier=tuple(turns)), max_tokens)
        logits, cache, length = self._window.prefill(continued)
        first, age = time.monotonic() - asked, status.age or 0
        words = model.respond(question, logits, max_tokens, cache, on_text)
        gesture = entry.sample if (entry := self._window.gesture(entries)) else None
        notes = notes_on(words, model.hands.adapter, self._had_hands, self._cue) + notes_on_gesture(gesture)
        notes += notes_on_turns(len(turns), len(continued.earlier))
        turns[:] = [*continued.earlier, Turn(question, words.answer)][-MAX_TURNS:]
        notes += [f"The newest frame is {age:.1f} s old."] * status.stale
        model.worker.wake(self)
        return LiveAnswer(
            **vars(words),
            provider=model.runner.provider,
            seconds=time.monotonic() - asked,
            prompt_tokens=length,
            frames=status.frames,
            notes=notes,
            boxes=model.boxes(words.answer, entries[-1].sample),
            pointing=pointing_at(gesture),
            earlier_turns=len(continued.earlier),
            first_token_seconds=first,
            age=age,
            stale=status.stale,
        )

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error

    def _require_sound(self) -> None:
        if self._error is not None:
            raise self._error
