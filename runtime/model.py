"""A loaded bundle that answers questions about clips."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from deixis.errors import InputError
from deixis.runtime.backends.backend import Provider
from deixis.runtime.backends.registry import open_runner
from deixis.runtime.backends.runner import Runner
from deixis.runtime.bundle.files import Bundle, open_bundle
from deixis.runtime.generate.answer import (
    MAX_TOKENS,
    Answer,
    OnText,
    check_max_tokens,
    notes_on,
    notes_on_turns,
)
from deixis.runtime.generate.answerer import Answerer
from deixis.runtime.generate.drawing import check_drawing, draw_answer
from deixis.runtime.generate.prefix_cache import PrefixCache
from deixis.runtime.generate.worker import Worker
from deixis.runtime.hands.conventions import require_convention
from deixis.runtime.hands.estimator import Estimator
from deixis.runtime.hands.gate import Drop, Gate
from deixis.runtime.hands.hand import HandSource
from deixis.runtime.hands.keypoints import KeypointFile, read_keypoints
from deixis.runtime.hands.registry import bundled_estimator, estimator_of
from deixis.runtime.inputs.gesture import (
    Cue,
    check_cue,
    find_gesture,
    notes_on_gesture,
    pointing_at,
    with_cue,
)
from deixis.runtime.inputs.prompt import Question, Slot, Turn, interleave
from deixis.runtime.inputs.reuse import check_reuse
from deixis.runtime.inputs.sampled_clip import OnSample, SampledClip, Source, sample_clip, whole_picture
from deixis.runtime.inputs.sampling import SamplingRule
from deixis.runtime.media.clip import Clip, Recognisable
from deixis.runtime.media.opening import notes_about, open_clip
from deixis.runtime.system.hashing import sha256
from deixis.runtime.system.heap import trim_heap
from deixis.runtime.system.outputs import Output, claim
from deixis.runtime.types import Progress, quiet


def load(
    bundle: str | Path,
    *,
    provider: Provider = "auto",
    threads: int | None = None,
    reuse: float = 0,
    progress: Progress = quiet,
) -> "Model":
    """Checks that no file has changed, then loads the graphs.

    With `reuse`, a frame within that many levels of the last one encoded gets its tokens.
    """
    check_reuse(reuse)
    progress("Loading the bundle", 0, 1)
    opened = open_bundle(bundle)
    model = Model(opened, open_runner(opened, provider, threads, progress), threads, reuse)
    trim_heap()
    return model


class Model(Answerer):
    """It answers one question at a time. Calls from several threads take turns, and live ones go first."""

    def __init__(self, bundle: Bundle, runner: Runner, threads: int | None = None, reuse: float = 0) -> None:
        manifest = bundle.manifest
        super().__init__(
            runner,
            bundle.prompter(),
            manifest.pixels,
            manifest.sampling,
            manifest.hands,
            reuse,
        )
        self.bundle, self.manifest, self.threads = bundle, manifest, threads
        self.worker = Worker(runner)
        self._last_read: tuple[object, tuple[SampledClip, Source]] | None = None
        runner.guard = bundle.require_unchanged

    @cached_property
    def estimator(self) -> Estimator:
        return self._open_estimator(self.threads)

    def live_estimator(self) -> Estimator:
        """For a session. One that tracks has a state, so each session gets its own."""
        return self._open_estimator(1) if estimator_of(self.bundle).tracks else self.estimator

    def ask(
        self,
        video: str | Path | Clip,
        question: str,
        options: Sequence[str] = (),
        *,
        history: Sequence[tuple[str, str]] = (),
        frames: int | None = None,
        keypoints: str | Path | HandSource | None = None,
        tau: float | None = None,
        drop: Drop = "hand",
        pointing: Cue | None = None,
        fps: float | None = None,
        max_tokens: int = MAX_TOKENS,
        draw: str | Path | None = None,
        force: bool = False,
        on_text: OnText | None = None,
        progress: Progress = quiet,
    ) -> Answer:
        """Hands come from `keypoints`, a file or your own source, or else from the bundle's estimator.

        `history` holds the earlier questions about this video, each with its answer.
        `pointing` shows the gesture in the pictures themselves.
        `draw` gets a frame with the pointed region and the answer's boxes. With `force`, it replaces a file.
        """
        started = time.perf_counter()
        turns = tuple(Turn(Question(text), answer) for text, answer in history)
        gate = Gate(self.hands.tau if tau is None else tau, drop)
        asked = Question(question, tuple(options), turns)
        check_max_tokens(max_tokens)
        check_cue(pointing, keypoints is not None or self.hands.estimator is not None)
        sampling = self.sampling.with_frames(frames)
        clip = open_clip(video, fps) if isinstance(video, str | os.PathLike) else video
        drawing = None if draw is None else self._claim_drawing(Path(draw), clip, keypoints, force)
        # The shortest that the prompt can be: a hopeless one is refused before any frame is decoded.
        fewest = min(sampling.frames, clip.expected_frames) if drop == "hand" else 1
        self.check_fits(self.prompter.build(replace(asked, earlier=()), [Slot(0, False)] * fewest, 0), fewest)

        def step(stage: str, done: int, total: int) -> None:
            self.worker.give_way()
            progress(stage, done, total)

        with self.worker.turn():
            if not turns:
                self.forget_tokens()
            # A GPU encodes while the host reads on. A CPU has no core to spare for that.
            as_read = self.runner.on_gpu and drop == "hand" and pointing != "arrow" and not self.reuse
            ahead = self.encoding_ahead() if as_read else None
            sampled, source = self._read(clip, sampling, keypoints, gate, bool(turns), step, ahead)
            shown = with_cue(sampled, pointing, gate, self.pixels, partial(whole_picture, clip))
            build = partial(self.prompter.build, slots=self.slots(shown, gate), duration=shown.duration)
            asked = self.fitted(asked, build, max_tokens)
            trim_heap()
            ids, tokens = self.prompt(shown, asked, gate), self.encode(shown, gate, step)
            self.keep_only(*tokens)
            step("Answering", 0, 1)
            with self._spare_cache() as cache:
                if not turns:
                    cache.forget()
                words = self.respond(asked, cache.fill(interleave(ids, *tokens)), max_tokens, cache, on_text)
        gesture = find_gesture(sampled.samples, gate)
        notes = notes_about(clip) + notes_on(words, self.hands.adapter, source is not None, pointing)
        notes += source.notes if isinstance(source, KeypointFile) else ()
        notes += notes_on_turns(len(turns), len(asked.earlier)) + notes_on_gesture(gesture)
        last = next(sample for sample in reversed(sampled.samples) if gate.keeps_picture(sample.hand))
        boxes, pointed = self.boxes(words.answer, last), pointing_at(gesture)
        if drawing is not None:
            frame = gesture if gesture and not boxes else last  # The boxes are about the last frame.
            picture = whole_picture(clip, frame.index)
            notes += draw_answer(drawing, picture, boxes, pointed if frame is gesture else None)
        return Answer(
            **vars(words),
            provider=self.runner.provider,
            seconds=time.perf_counter() - started,
            prompt_tokens=len(ids),
            frames=[self.report(sample, gate) for sample in sampled.samples],
            notes=notes,
            boxes=boxes,
            pointing=pointed,
            earlier_turns=len(asked.earlier),
        )

    def _read(
        self,
        clip: Clip,
        sampling: SamplingRule,
        keypoints: str | Path | HandSource | None,
        gate: Gate,
        follow_up: bool,
        progress: Progress,
        on_sample: OnSample | None,
    ) -> tuple[SampledClip, Source]:
        """A follow-up about the same clip and hands takes the last question's samples."""
        key = _reading_key(clip, sampling, keypoints, gate)
        if follow_up and self._last_read is not None and self._last_read[0] == key:
            return self._last_read[1]
        self._last_read, source = None, self._hand_source(keypoints, gate)
        sampled = sample_clip(clip, sampling, self.pixels, source, progress, gate.tau, on_sample)
        self._check_hands(sampled, source, gate)
        if key is not None:
            self._last_read = key, (sampled, source)
        return sampled, source

    @contextmanager
    def _spare_cache(self) -> Iterator[PrefixCache]:
        """Of two, the one that the live window doesn't need, so that its questions can come in between."""
        if len(self.caches) == 1:
            yield self.caches[0]
            return
        needed = self.worker.front.cache() if self.worker.front else None
        self._borrowed = cache = next(each for each in self.caches if each is not needed)
        before, cache.runner.before_chunk = cache.runner.before_chunk, self.worker.give_way
        try:
            yield cache
        finally:
            self._borrowed, cache.runner.before_chunk = None, before

    def _open_estimator(self, threads: int | None) -> Estimator:
        return bundled_estimator(
            self.bundle, lambda graph: self.runner.hand_network(self.bundle, graph, threads)
        )

    def _claim_drawing(self, path: Path, clip: Clip, keypoints: object, force: bool) -> Output:
        check_drawing(path)
        file = keypoints if isinstance(keypoints, str | Path) else None
        return claim(path, "ask --draw", [clip.path, self.bundle.folder, file], force)

    def _hand_source(self, keypoints: str | Path | HandSource | None, gate: Gate) -> Source:
        if isinstance(keypoints, str | Path):
            return read_keypoints(keypoints, self.hands.accepted)
        if keypoints is not None:
            return keypoints
        return self.estimator if gate.drop == "frame" or self.hands.estimator else None

    def _check_hands(self, sampled: SampledClip, source: Source, gate: Gate) -> None:
        if not isinstance(source, Estimator | KeypointFile):
            seen = (sample.hand for sample in sampled.samples if sample.hand)
            require_convention(seen, self.hands.accepted, "The tracker's joints")
        if not any(gate.keeps_picture(sample.hand) for sample in sampled.samples):
            raise InputError(
                f"--drop frame left nothing: no sampled frame has a hand at τ = {gate.tau:g}. "
                "Use --drop hand, or a lower --tau."
            )


def _reading_key(
    clip: Clip, sampling: SamplingRule, keypoints: str | Path | HandSource | None, gate: Gate
) -> object:
    """All that a clip's samples depend on. None if that can't be known, as with the caller's own tracker."""
    with suppress(OSError):  # The readers of the clip and of the keypoints will name the cause.
        if not isinstance(clip, Recognisable) or (fingerprint := clip.fingerprint()) is None:
            return None
        if keypoints is None:
            return fingerprint, sampling, gate
        if isinstance(keypoints, str | Path) and Path(keypoints).is_file():
            return fingerprint, sampling, gate, Path(keypoints).suffix, sha256(Path(keypoints))
    return None
