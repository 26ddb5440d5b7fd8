"""The ring of encoded frames, and its prefill ahead of the question.

A full window drops its older half at once. Positions and labels then start again, so its cache is of no more
use. With a second cache, that newer half is already prefilled there, and no question waits for a rebuild.
Either way a frame is prefilled twice in its life.

People point, lower the hand and then ask. So the frame with the gesture outlives a slide while it is recent.

If the encoder takes frames in pairs, a slide keeps or drops whole pairs. A frame that still waits for its
partner is shown as a pair with itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from deixis.runtime.backends.segments import Embeddings, Segment
from deixis.runtime.generate.answer import MAX_TOKENS
from deixis.runtime.generate.answerer import Answerer
from deixis.runtime.generate.prefix_cache import PrefixCache
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.gesture import RECENT_SECONDS, find_gesture
from deixis.runtime.inputs.pixels import in_groups
from deixis.runtime.inputs.prompt import Ids, Question, Slot, Turn, interleave
from deixis.runtime.inputs.sampled_clip import SampledFrame
from deixis.runtime.types import Floats, Picture

_ANY = Question("?")


@dataclass(frozen=True, eq=False)
class Entry:
    sample: SampledFrame
    visual: Embeddings | None
    """Of a pair, the second frame has the tokens."""
    hand: Embeddings | None
    arrived: float
    close_up: Picture | None = None
    """The region that its hand points at, if the model is to be shown that."""


class Window:
    def __init__(self, model: Answerer, frames: int, gate: Gate) -> None:
        self._model, self._prompter, self.size, self.gate = model, model.prompter.live(), frames, gate
        self._frames_first = not self._prompter.layout.question_first
        self._group = group = model.pixels.group
        self._hop = group * (-(-frames // (2 * group)) if self._frames_first else 1)
        self.entries: tuple[Entry, ...] = ()
        self._ending: tuple[list[Entry], Embeddings] | None = None
        self.slides = 0
        model.check_fits(self._prompter.build(_ANY, [Slot(0, model.hands.adapter)] * frames, 0), frames)

    @property
    def wants_two_caches(self) -> bool:
        return self._frames_first and self.size > 1

    def picture_for(self, sample: SampledFrame) -> Picture | None:
        """What to encode before that frame is added. None if it must wait for its partner."""
        before = self._before(sample)
        frames = [*(entry.sample.picture for entry in before[len(self._whole(before)) :]), sample.picture]
        return self._model.pixels.grouped(frames)[0] if len(frames) == self._group else None

    def add(
        self,
        sample: SampledFrame,
        visual: Embeddings | None,
        arrived: float = 0,
        close_up: Picture | None = None,
    ) -> None:
        hand = None
        if sample.hand and self._model.has_token(sample, self.gate):
            (hand,) = self._model.runner.encode_hands([sample.hand.joints])
        self.slides += len(self.entries) == self.size
        self.entries = (*self._before(sample), Entry(sample, visual, hand, arrived, close_up))

    def clear(self) -> None:
        self.entries, self._ending = (), None

    def gesture(self, entries: Sequence[Entry]) -> Entry | None:
        sample = find_gesture([entry.sample for entry in entries], self.gate)
        return next((entry for entry in entries if entry.sample is sample), None)

    def cache(self) -> PrefixCache | None:
        """The one that holds most of these frames."""
        entries = self._whole(self.entries)
        return _warmest(self._model.free_caches, self._up_to_question(entries)[0]) if entries else None

    def work(self, after_slide: bool = False) -> bool:
        """Prefills one frame with its hand, of this window or of the next one. False if that is done."""
        entries, caches = (
            self._whole(self._after_slide() if after_slide else self.entries),
            self._model.free_caches,
        )
        if not (entries and self._frames_first) or (after_slide and len(caches) == 1):
            return False
        if after_slide and (taken := self.cache()):
            caches.remove(taken)
        prompt, ends = self._up_to_question(entries)
        cache = _warmest(caches, prompt)
        if (done := cache.shared(prompt)) == len(prompt):
            return False
        cache.fill(prompt[: next(end for end in ends if end > done)])
        return True

    def work_on(self, turns: Sequence[Turn]) -> bool:
        """Prefills what follows the whole frames: one without its partner, and then the conversation."""
        if not (self.entries and self._frames_first and (turns or len(self.entries) % self._group)):
            return False
        entries, question = self._shown(), self.fitted(replace(_ANY, earlier=tuple(turns)), MAX_TOKENS)
        prompt, ends = self._with_frame_ends(self._ids(entries, question), entries)
        prompt = prompt if question.earlier else prompt[: ends[-1]]
        if (cache := _warmest(self._model.free_caches, prompt)).shared(prompt) == len(prompt):
            return False
        cache.fill(prompt)
        return True

    def fitted(self, question: Question, max_tokens: int) -> Question:
        return self._model.fitted(question, partial(self._ids, self._shown()), max_tokens)

    def prefill(self, question: Question) -> tuple[Floats, PrefixCache, int]:
        """The first token's logits, the cache that holds the prompt, and the prompt's length."""
        entries = self._shown()
        self._model.check_fits(ids := self._ids(entries, question), len(entries))
        prompt, ends = self._with_frame_ends(ids, entries)
        ahead = prompt[: ends[-1] if self._frames_first else 0]
        cache = _warmest(self._model.free_caches, prompt if question.earlier else ahead)
        if cache.shared(ahead) < len(ahead):
            cache.fill(ahead)
        # A first question always starts from the same place, so that not even rounding depends on another.
        return cache.fill(prompt, keep=None if question.earlier else len(ahead)), cache, len(ids)

    def _before(self, coming: SampledFrame) -> tuple[Entry, ...]:
        return self._after_slide(coming) if len(self.entries) == self.size else self.entries

    def _whole(self, entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
        """Without a frame that waits for its partner."""
        return entries[: len(entries) - len(entries) % self._group]

    def _after_slide(self, coming: SampledFrame | None = None) -> tuple[Entry, ...]:
        """What a slide keeps. If it drops just one frame or pair, the gesture takes the next one's place."""
        kept, tight = self.entries[self._hop :], self._hop == self._group
        samples = [entry.sample for entry in self.entries] + ([coming] if coming and tight else [])
        gesture = find_gesture(samples, self.gate) if kept else None
        if gesture is None or samples[-1].time - gesture.time > RECENT_SECONDS:
            return kept
        for leaving in in_groups(self.entries[: self._hop], self._group):
            if any(entry.sample is gesture for entry in leaving):
                return (*leaving, *kept[self._group * tight :])
        return kept

    def _shown(self) -> tuple[Entry, ...]:
        """The entries, and then the gesture's close-up if it has one. What has no tokens yet is encoded."""
        entries, whole = self.entries, self._whole(self.entries)
        sources, rest = list(entries[len(whole) :]), list(entries[len(whole) :])
        gesture = self.gesture(entries) if any(entry.close_up is not None for entry in entries) else None
        if gesture is not None and gesture.close_up is not None:
            closer = replace(gesture.sample, picture=gesture.close_up, time=entries[-1].sample.time)
            sources, rest = [*sources, gesture], [*rest, replace(gesture, sample=closer, visual=None)]
        if not rest:
            return entries
        if self._ending is None or self._ending[0] != sources:
            pictures = self._model.pixels.grouped([entry.sample.picture for entry in rest])
            self._ending = sources, self._model.runner.encode_frames(pictures)[0]
        return (*whole, *rest[:-1], replace(rest[-1], visual=self._ending[1]))

    def _ids(self, entries: Sequence[Entry], question: Question) -> Ids:
        """Those of a clip which starts at the first of `entries`."""
        start, end = entries[0].sample.time, entries[-1].sample.time
        slots = [Slot(entry.sample.time - start, entry.hand is not None) for entry in entries]
        return self._prompter.build(question, slots, end - start)

    def _up_to_question(self, entries: Sequence[Entry]) -> tuple[list[Segment], list[int]]:
        prompt, ends = self._with_frame_ends(self._ids(entries, _ANY), entries)
        return prompt[: ends[-1]], ends

    def _with_frame_ends(self, ids: Ids, entries: Sequence[Entry]) -> tuple[list[Segment], list[int]]:
        """The prompt, and the number of its segments up to the end of each frame or pair with its hands."""
        prompt = interleave(ids, [e.visual for e in entries if e.visual], [e.hand for e in entries if e.hand])
        handles = [at + 1 for at, segment in enumerate(prompt) if isinstance(segment, Embeddings)]
        groups = in_groups(entries, self._group)
        counts = accumulate(1 + sum(entry.hand is not None for entry in each) for each in groups)
        return prompt, [handles[count - 1] for count in counts]


def _warmest(caches: Sequence[PrefixCache], prompt: Sequence[Segment]) -> PrefixCache:
    return max(caches, key=lambda cache: cache.shared(prompt))
