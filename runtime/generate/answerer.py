"""From a sampled clip and a question to logits and words, on any runner."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from deixis.errors import InputError
from deixis.runtime.backends.runner import Runner
from deixis.runtime.backends.segments import Embeddings
from deixis.runtime.bundle.manifest import HandRule
from deixis.runtime.generate.answer import FrameReport, OnText, Words
from deixis.runtime.generate.boxes import pixel_boxes
from deixis.runtime.generate.prefix_cache import PrefixCache
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.prompt import MAX_QUESTION_CHARACTERS, Ids, Prompter, Question, Slot, interleave
from deixis.runtime.inputs.reuse import Content, Reuser
from deixis.runtime.inputs.sampled_clip import SampledClip, SampledFrame
from deixis.runtime.inputs.sampling import SamplingRule
from deixis.runtime.scores import log_softmax
from deixis.runtime.types import Floats, Picture, Progress, quiet


class Encodings(Protocol):
    """From a picture's hash to its tokens."""

    def get(self, key: str, /) -> Floats | None: ...

    def __setitem__(self, key: str, tokens: Floats, /) -> None: ...


class Answerer:
    """Until `forget`, it encodes no picture twice, and keeps the part of a prompt that the last one shared.

    Pictures and hands are known by their contents, so no answer depends on an earlier one but for rounding.
    """

    def __init__(
        self,
        runner: Runner,
        prompter: Prompter,
        pixels: PixelRule,
        sampling: SamplingRule,
        hands: HandRule,
        reuse: float = 0,
    ) -> None:
        self.runner, self.prompter = runner, prompter
        self.pixels, self.sampling, self.hands, self.reuse = pixels, sampling, hands, reuse
        self.caches = [PrefixCache(runner)]
        """A live window may add a second."""
        self._borrowed: PrefixCache | None = None
        self.kept: Encodings | None = None
        """If set, it holds copies of the pictures' tokens, and `forget` leaves them."""
        self.forget()

    @property
    def free_caches(self) -> list[PrefixCache]:
        """Those that no unfinished answer about a clip is using."""
        return [cache for cache in self.caches if cache is not self._borrowed]

    def forget(self) -> None:
        self.forget_tokens()
        self.caches[0].forget()

    def forget_tokens(self) -> None:
        self._frames: dict[Content, Embeddings] = {}
        self._hands: dict[bytes, Embeddings] = {}

    def has_token(self, sample: SampledFrame, gate: Gate) -> bool:
        return self.hands.adapter and gate.passes(sample.hand)

    def prompt(self, sampled: SampledClip, question: Question, gate: Gate) -> Ids:
        ids = self.prompter.build(question, slots := self.slots(sampled, gate), sampled.duration)
        self.check_fits(ids, len(slots))
        return ids

    def slots(self, sampled: SampledClip, gate: Gate) -> list[Slot]:
        return [Slot(s.time, self.has_token(s, gate)) for s in sampled.samples if gate.keeps_picture(s.hand)]

    def fitted(self, question: Question, build: Callable[[Question], Ids], max_tokens: int) -> Question:
        """Without as many of its oldest turns as it takes to leave room for the answer."""
        turns, room = question.earlier, self.runner.shape.context - (1 if question.options else max_tokens)
        lengths = accumulate(len(turn.question.text) + len(turn.answer) + 1 for turn in reversed(turns))
        hopeless = sum(length > MAX_QUESTION_CHARACTERS for length in lengths)

        def fits(first: int) -> bool:
            return first == len(turns) or len(build(replace(question, earlier=turns[first:]))) <= room

        first = hopeless if fits(hopeless) else bisect_left(range(len(turns)), True, hopeless, key=fits)
        return replace(question, earlier=turns[first:])

    def joints(self, sampled: SampledClip, gate: Gate) -> list[Floats]:
        return [
            sample.hand.joints for sample in sampled.samples if sample.hand and self.has_token(sample, gate)
        ]

    def encode(
        self, sampled: SampledClip, gate: Gate, progress: Progress = quiet
    ) -> tuple[list[Embeddings], list[Embeddings]]:
        """The frames and the hands that the prompt has places for."""
        stand_in = Reuser(Content, self.reuse)
        kept = [sample.picture for sample in sampled.samples if gate.keeps_picture(sample.hand)]
        frames = [stand_in(picture) for picture in self.pixels.grouped(kept)]
        self._encode_new(frames, progress)
        hands = [(joints.tobytes(), joints) for joints in self.joints(sampled, gate)]
        unseen = {key: joints for key, joints in hands if key not in self._hands}
        self._hands.update(zip(unseen, self.runner.encode_hands(list(unseen.values())), strict=True))
        return [self._frames[frame] for frame in frames], [self._hands[key] for key, _ in hands]

    def encoding_ahead(self) -> Callable[[SampledFrame], None]:
        """Takes a clip's samples as they are read, and encodes each full batch, which `encode` then finds."""
        waiting: list[Picture] = []

        def take(sample: SampledFrame) -> None:
            waiting.append(sample.picture)
            if len(waiting) == self.runner.batch * self.pixels.group:
                self._encode_new(list(map(Content, self.pixels.grouped(waiting))), quiet)
                waiting.clear()

        return take

    def keep_only(self, visual: Sequence[Embeddings], hands: Sequence[Embeddings]) -> None:
        """Lets go of all frames and hands but these, which a follow-up will need again."""
        serials = {each.serial for each in (*visual, *hands)}
        self._frames = {key: each for key, each in self._frames.items() if each.serial in serials}
        self._hands = {key: each for key, each in self._hands.items() if each.serial in serials}

    def _encode_new(self, frames: Sequence[Content], progress: Progress) -> None:
        new = [frame for frame in dict.fromkeys(frames) if frame not in self._frames]
        for start in range(0, len(new), self.runner.batch):
            progress("Encoding frames", start, len(new))
            batch = new[start : start + self.runner.batch]
            self._frames.update(zip(batch, self._encode([frame.picture for frame in batch]), strict=True))

    def _encode(self, pictures: Sequence[Picture]) -> list[Embeddings]:
        if self.kept is None:
            return self.runner.encode_frames(pictures)
        frames = []
        for picture in pictures:
            if (tokens := self.kept.get(key := hashlib.sha256(picture.tobytes()).hexdigest())) is None:
                self.kept[key] = tokens = self.runner.read(*self.runner.encode_frames([picture]))
            frames.append(self.runner.place(tokens))
        return frames

    def prefill(self, ids: Ids, visual: Sequence[Embeddings], hands: Sequence[Embeddings]) -> Floats:
        return self.caches[0].fill(interleave(ids, visual, hands))

    def logits(self, sampled: SampledClip, question: Question, gate: Gate) -> Floats:
        """The scores of the answer's first token."""
        return self.prefill(self.prompt(sampled, question, gate), *self.encode(sampled, gate))

    def decode(self, logits: Floats, runner: Runner | None = None) -> Iterator[Floats]:
        """The scores of each token of the greedy answer. It ends on a stop token or a full context."""
        runner = runner or self.runner
        yield logits
        while (token := int(logits.argmax())) not in self.prompter.layout.stop_ids:
            if runner.length == runner.shape.context:
                return
            yield (logits := runner.append([token]))

    def generate(
        self, logits: Floats, max_tokens: int, cache: PrefixCache | None = None, on_text: OnText | None = None
    ) -> Words:
        """`on_text` is called at each token with what is new, which is nothing within a character."""
        tokens, sent, cache = list[int](), "", cache or self.caches[0]
        for step in self.decode(logits, cache.runner):
            stopped = (token := int(step.argmax())) in self.prompter.layout.stop_ids
            if stopped or len(tokens) == max_tokens:
                break
            tokens.append(token)
            if on_text is not None:
                whole = self.prompter.decode(tokens).rstrip("\ufffd").strip()
                on_text(new := whole[len(sent) :] if whole.startswith(sent) else "")
                sent += new
        cache.record(tokens)
        text = self.prompter.decode(tokens).strip()
        if on_text is not None:
            on_text(text[len(sent) :])
        return Words(text, None, [], not stopped, len(tokens))

    def respond(
        self, question: Question, logits: Floats, max_tokens: int, cache: PrefixCache, on_text: OnText | None
    ) -> Words:
        if not question.options:
            return self.generate(logits, max_tokens, cache, on_text)
        probs = np.exp(log_softmax(logits[self.prompter.letter_ids(question)]))
        best = int(probs.argmax())
        if on_text is not None:
            on_text(question.options[best])
        return Words(question.options[best], question.letters[best], probs.tolist(), False, 1)

    def report(self, sample: SampledFrame, gate: Gate) -> FrameReport:
        confidence = None if sample.hand is None else sample.hand.confidence
        token, picture = self.has_token(sample, gate), gate.keeps_picture(sample.hand)
        return FrameReport(sample.index, sample.time, confidence, token, picture)

    def boxes(self, text: str, sample: SampledFrame) -> list[list[int]]:
        scale = self.prompter.layout.box_scale
        return (
            [[round(value) for value in box] for box in pixel_boxes(text, scale, sample.size)]
            if scale
            else []
        )

    def check_fits(self, ids: Ids, frames: int) -> None:
        context = self.runner.shape.context
        if len(ids) >= context:
            raise InputError(
                f"The question and {frames} frames take at least {len(ids):,} tokens, and the model's "
                f"context is {context:,}. Use fewer --frames or a shorter question."
            )
