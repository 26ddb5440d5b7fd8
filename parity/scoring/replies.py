"""Ask a model the questions about one video."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from string import ascii_uppercase
from typing import Any

import numpy as np

from deixis.calib.datasets.items import Item
from deixis.calib.datasets.viewing import Viewer
from deixis.errors import MismatchError
from deixis.parity.scoring.letters import extract_letter
from deixis.parity.scoring.referral import mark, says
from deixis.runtime.backends.segments import Embeddings
from deixis.runtime.generate.answerer import Answerer
from deixis.runtime.hands.gate import Drop, Gate
from deixis.runtime.hands.hand import Hand, HandSource
from deixis.runtime.inputs.gesture import Cue
from deixis.runtime.inputs.prompt import Question
from deixis.runtime.inputs.sampled_clip import SampledClip, SampledFrame
from deixis.runtime.live.window import Window
from deixis.runtime.scores import log_softmax
from deixis.runtime.system.hashing import digest
from deixis.runtime.types import Floats, Settings

_MASS, _FEWEST, _MOST = 0.999, 32, 2048
_MOST_AT_A_STEP = 256
_MAX_TOKENS, _MAX_REFERRAL_TOKENS, _MAX_OPEN_TOKENS = 16, 50, 64


class Protocol(Settings):
    """What is set for one run. None is the model's own setting."""

    frames: int | None = None
    tau: float | None = None
    drop: Drop = "hand"
    blind: bool = False
    pointing: Cue | None = None


class Seen(Settings):
    """A sampled frame's hand, before the gate."""

    index: int
    confidence: float | None = None
    joints: list[list[float]] | None = None

    def hand(self) -> Hand | None:
        return None if self.confidence is None else Hand(self.confidence, np.array(self.joints))


class Step(Settings):
    """One position along the reference's reply: some tokens' `log_probs`, and the likeliest token of all."""

    tokens: list[int]
    log_probs: list[float]
    best: int


class OwnHands(Settings):
    """Of a reply with the bundle's own estimator: the KL that this alone caused, and the text at each τ."""

    kl: float
    texts: list[tuple[float, str]]


class Reply(Settings):
    """`log_probs` are for each of `tokens`, after `prefix`. They are empty if anything was not finite."""

    id: str
    text: str
    letter: str | None
    option_probs: list[float]
    tokens: list[int]
    log_probs: list[float]
    prompt: str
    """A hash of the prompt's ids and joints."""
    frames: list[Seen]
    prefix: tuple[int, ...] = ()
    """The reference's reply without its last token. For HOI-QA, up to the one of which it was least sure."""
    steps: tuple[Step, ...] = ()
    """For an open question: each position of the reference's reply, with that reply given up to there."""
    own_hands: OwnHands | None = None

    @property
    def likeliest(self) -> str | None:
        """The letter that `ask` answers with, whatever the text says."""
        return ascii_uppercase[int(np.argmax(self.option_probs))] if self.option_probs else None

    def reread(self, item: Item, official: bool) -> "Reply":
        """With the letter read from the text by those rules, whichever a saved reply was read by."""
        letter = extract_letter(self.text, item.question.letters, official) if self.option_probs else None
        return self.model_copy(update={"letter": letter})

    def marks(self, item: Item) -> list[bool]:
        """Whether it is right. A question with two boxes has two, and one with no answer has none."""
        if item.is_open:
            return [says(self.text, item.answer)] if item.answer else []
        return mark(item, item.referral, self.text).right if item.referral else [self.letter == item.answer]


@dataclass(frozen=True)
class Evaluator:
    answerer: Answerer
    protocol: Protocol
    estimator: Callable[[], HandSource | None]
    stream: bool = False
    """Whether the frames go through a live window, with its prompt."""

    @property
    def gate(self) -> Gate:
        tau = self.protocol.tau
        return Gate(self.answerer.hands.tau if tau is None else tau, self.protocol.drop)

    @property
    def viewer(self) -> Viewer:
        model, protocol = self.answerer, self.protocol
        wanted = model.hands.adapter or protocol.drop == "frame" or protocol.pointing
        sampling, estimator = (
            model.sampling.with_frames(protocol.frames),
            self.estimator if wanted else lambda: None,
        )
        return Viewer(
            sampling, model.pixels, model.hands.accepted, estimator, self.gate.tau, protocol.pointing
        )

    def view(self, items: Sequence[Item], like: Mapping[str, Reply] | None = None) -> list[SampledClip]:
        """With `like`, the hands are those that the other side was given."""
        model = self.answerer
        if self.protocol.blind:  # With no frame at all, a model may not even reply with a letter.
            grey = np.full((*model.pixels.shape[:2], 3), 128, np.uint8)
            return [SampledClip((SampledFrame(0, 0, grey, None, (grey.shape[1], len(grey))),), 0)] * len(
                items
            )
        sampled_clips = self.viewer.view(
            items[0].video, items, hands=like is None or bool(self.protocol.pointing)
        )
        if like is None:
            return sampled_clips
        hands = [{seen.index: seen.hand() for seen in like[item.id].frames} for item in items]
        return [
            replace(sampled, samples=tuple(replace(s, hand=h.get(s.index)) for s in sampled.samples))
            for sampled, h in zip(sampled_clips, hands, strict=True)
        ]

    def ask(self, items: Sequence[Item], like: Mapping[str, Reply] | None = None) -> list[Reply]:
        """The video is encoded once. Its replies don't depend on what was asked before."""
        self.answerer.forget()
        pairs = zip(items, self.view(items, like), strict=True)
        return [self.reply(item, sampled, like[item.id] if like else None) for item, sampled in pairs]

    def reply(self, item: Item, sampled: SampledClip, like: Reply | None) -> Reply:
        model, gate, question = self.answerer, self.gate, item.question
        ids, letters = model.prompt(sampled, question, gate), model.prompter.letter_ids(question)
        given: dict[str, Any] = {
            "id": item.id,
            "prompt": digest(ids.tolist(), [joints.tolist() for joints in model.joints(sampled, gate)])[:16],
            "frames": [_seen(sample.index, sample.hand) for sample in sampled.samples],
        }
        try:
            visual, hands = model.encode(sampled, gate)
            live = self.stream and visual
            logits = self._streamed(sampled, visual, question) if live else model.prefill(ids, visual, hands)
            prefix, steps = tuple[int, ...](), tuple[Step, ...]()
            if letters:
                text = model.generate(logits, _MAX_TOKENS).answer
            elif item.is_open:
                text, prefix, steps = self._open_reply(logits, like)
            else:
                text, prefix, logits = self._referral_reply(logits, like)
        except MismatchError as error:
            return Reply(**given, text=str(error), letter=None, option_probs=[], tokens=[], log_probs=[])
        kept = like.tokens if like else likeliest(logits, letters)
        return Reply(
            **given,
            text=text,
            letter=extract_letter(text, question.letters) if letters else None,
            option_probs=np.exp(log_softmax(logits[letters])).tolist() if letters else [],
            tokens=kept,
            log_probs=log_softmax(logits)[kept].tolist(),
            prefix=prefix,
            steps=steps,
        )

    def _streamed(self, sampled: SampledClip, visual: Sequence[Embeddings], question: Question) -> Floats:
        samples = [sample for sample in sampled.samples if self.gate.keeps_picture(sample.hand)]
        window, tokens = Window(self.answerer, len(samples), self.gate), iter(visual)
        for sample in samples:
            window.add(sample, None if window.picture_for(sample) is None else next(tokens))
            while window.work():
                pass
        return window.prefill(question)[0]

    def _open_reply(
        self, logits: Floats, like: Reply | None
    ) -> tuple[str, tuple[int, ...], tuple[Step, ...]]:
        """The model's own words, and its scores along the reference's, which its own may leave."""
        model, start = self.answerer, self.answerer.runner.length
        scores = list(islice(model.decode(logits), _MAX_OPEN_TOKENS))
        own = [int(each.argmax()) for each in scores]
        prefix = like.prefix if like else tuple(own[:-1])
        shared = next(
            (at for at, token in enumerate(prefix) if own[:-1][at : at + 1] != [token]), len(prefix)
        )
        model.runner.truncate(start + shared)
        scores = [*scores[: shared + 1], *(model.runner.append([token]) for token in prefix[shared:])]
        kept = [s.tokens for s in like.steps] if like else [likeliest(s, (), _MOST_AT_A_STEP) for s in scores]
        steps = (
            Step(tokens=tokens, log_probs=log_softmax(each)[tokens].tolist(), best=int(each.argmax()))
            for each, tokens in zip(scores, kept, strict=True)
        )
        return model.prompter.decode(own).strip(), prefix, tuple(steps)

    def _referral_reply(self, logits: Floats, like: Reply | None) -> tuple[str, tuple[int, ...], Floats]:
        """Every box starts with the same brace, so the first token would compare nothing."""
        model, start = self.answerer, self.answerer.runner.length
        steps = list(islice(model.decode(logits), _MAX_REFERRAL_TOKENS))
        tokens = [int(step.argmax()) for step in steps]
        text = model.prompter.decode(tokens).strip()
        if like is None:
            at = int(np.argmin([log_softmax(step).max() for step in steps]))
            return text, tuple(tokens[:at]), steps[at]
        model.runner.truncate(start)
        return (
            text,
            like.prefix,
            model.runner.append(like.prefix) if like.prefix else logits,
        )


def likeliest(logits: Floats, letters: Sequence[int], most: int = _MOST) -> list[int]:
    """The tokens that hold 99.9% of the probability, within limits, and the letters."""
    order = np.argsort(-logits)
    count = np.searchsorted(np.exp(log_softmax(logits))[order].cumsum(), _MASS) + 1
    return sorted({*order[: np.clip(count, _FEWEST, most)].tolist(), *letters})


def kl_between(reference: Reply, other: Reply) -> float:
    """Over the reference's likeliest tokens and the letters, with all the others as one more.

    For an open question, it is the mean over the steps of the reference's reply.
    """
    if not other.log_probs:
        return float("inf")
    if not reference.steps:
        return _kl(reference.log_probs, other.log_probs)
    pairs = zip(reference.steps, other.steps, strict=True)
    return fmean(_kl(theirs.log_probs, ours.log_probs) for theirs, ours in pairs)


def _kl(reference: list[float], other: list[float]) -> float:
    both = np.exp([reference, other])
    p, q = np.maximum(np.column_stack([both, 1 - both.sum(1)]), 1e-15)
    return max(float((p * np.log(p / q)).sum()), 0.0)


def _seen(index: int, hand: Hand | None) -> Seen:
    return (
        Seen(index=index, confidence=hand.confidence, joints=hand.joints.tolist())
        if hand
        else Seen(index=index)
    )
