"""From footage and a question to logits and words, on any runner."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from deixis.errors import InputError
from deixis.runtime.answer import FrameReport, OnText, Words
from deixis.runtime.backends.runner import Runner
from deixis.runtime.boxes import pixel_boxes
from deixis.runtime.hands.gate import Gate
from deixis.runtime.lane import Lane
from deixis.runtime.manifest import HandRule
from deixis.runtime.pixels import PixelRule
from deixis.runtime.prompt import Ids, Prompter, Question, Slot, embed
from deixis.runtime.reuse import Reuser
from deixis.runtime.sampling import SamplingRule
from deixis.runtime.scores import log_softmax
from deixis.runtime.shots import Footage, Shot
from deixis.runtime.types import Floats, Picture, Progress, Table, quiet


class Encodings(Protocol):
    """From a picture's hash to its tokens."""

    def get(self, key: str, /) -> Floats | None: ...

    def __setitem__(self, key: str, tokens: Floats, /) -> None: ...


class Answerer:
    """Until `forget`, it encodes no picture twice, and keeps the part of a prompt that the last one shared.

    Both are found by comparing contents, so no answer depends on an earlier question but for rounding.
    """

    def __init__(
        self,
        runner: Runner,
        prompter: Prompter,
        table: Table,
        pixels: PixelRule,
        sampling: SamplingRule,
        hands: HandRule,
        reuse: float = 0,
    ) -> None:
        self.runner, self.prompter, self.table = runner, prompter, table
        self.pixels, self.sampling, self.hands, self.reuse = pixels, sampling, hands, reuse
        self.lanes = [Lane(runner)]
        """For live windows, which may add a second."""
        self.kept: Encodings | None = None
        """If set, it holds the pictures' tokens, and `forget` leaves them."""
        self.forget()

    def forget(self) -> None:
        self._encoded: Encodings = dict[str, Floats]() if self.kept is None else self.kept
        self.release()

    def release(self) -> None:
        """Called by whatever else is about to use the runner's cache."""
        self._prefilled = np.empty((0, self.table.shape[1]), np.float32)

    def has_token(self, shot: Shot, gate: Gate) -> bool:
        return self.hands.adapter and gate.passes(shot.hand)

    def prompt(self, footage: Footage, question: Question, gate: Gate) -> Ids:
        slots = [Slot(s.time, self.has_token(s, gate)) for s in footage.shots if gate.keeps_picture(s.hand)]
        ids = self.prompter.build(question, slots, footage.duration)
        self.check_fits(ids, len(slots))
        return ids

    def joints(self, footage: Footage, gate: Gate) -> list[Floats]:
        return [shot.hand.joints for shot in footage.shots if shot.hand and self.has_token(shot, gate)]

    def encode(
        self, footage: Footage, gate: Gate, progress: Progress = quiet
    ) -> tuple[list[Floats], list[Floats]]:
        """The visual tokens and the hand tokens that the prompt has places for."""
        shots, visual = [shot for shot in footage.shots if gate.keeps_picture(shot.hand)], list[Floats]()
        encode = Reuser(self._encode_once, self.reuse)
        for shot in shots:
            progress("Encoding frames", len(visual), len(shots))
            visual.append(encode(shot.picture))
        return visual, [self.runner.encode_hand(joints) for joints in self.joints(footage, gate)]

    def encode_picture(self, picture: Picture) -> Floats:
        return self.runner.encode_frame(self.pixels.normalise(picture))

    def _encode_once(self, picture: Picture) -> Floats:
        if (tokens := self._encoded.get(key := hashlib.sha256(picture.tobytes()).hexdigest())) is None:
            self._encoded[key] = tokens = self.encode_picture(picture)
        return tokens

    def prefill(self, ids: Ids, visual: Sequence[Floats], hands: Sequence[Floats]) -> Floats:
        rows = embed(ids, self.table, visual, hands)
        most = min(len(rows) - 1, len(self._prefilled), self.runner.length)
        shared = int(np.argmin([*(rows[:most] == self._prefilled[:most]).all(1), False]))
        self.lanes[0].forget()
        self.runner.truncate(shared)
        self._prefilled = rows  # Should `append` fail, the runner's length tells how much of it is there.
        return self.runner.append(rows[shared:])

    def logits(self, footage: Footage, question: Question, gate: Gate) -> Floats:
        """The scores of the answer's first token."""
        return self.prefill(self.prompt(footage, question, gate), *self.encode(footage, gate))

    def decode(self, logits: Floats, runner: Runner | None = None) -> Iterator[Floats]:
        """The scores of each token of the greedy answer. It ends on a stop token or a full context."""
        runner = runner or self.runner
        yield logits
        while (token := int(logits.argmax())) not in self.prompter.layout.stop_ids:
            if runner.length == runner.shape.context:
                return
            yield (logits := runner.append(self.table[[token]]))

    def generate(
        self, logits: Floats, max_tokens: int, runner: Runner | None = None, on_text: OnText | None = None
    ) -> Words:
        """`on_text` is called at each token with what is new, which is nothing within a character."""
        tokens, sent = list[int](), ""
        for step in self.decode(logits, runner):
            stopped = (token := int(step.argmax())) in self.prompter.layout.stop_ids
            if stopped or len(tokens) == max_tokens:
                break
            tokens.append(token)
            if on_text is not None:
                whole = self.prompter.decode(tokens).rstrip("\ufffd").strip()
                on_text(new := whole[len(sent) :] if whole.startswith(sent) else "")
                sent += new
        text = self.prompter.decode(tokens).strip()
        if on_text is not None:
            on_text(text[len(sent) :])
        return Words(text, None, [], not stopped, len(tokens))

    def respond(
        self, question: Question, logits: Floats, max_tokens: int, runner: Runner, on_text: OnText | None
    ) -> Words:
        if not question.options:
            return self.generate(logits, max_tokens, runner, on_text)
        probs = np.exp(log_softmax(logits[self.prompter.letter_ids(question)]))
        best = int(probs.argmax())
        if on_text is not None:
            on_text(question.options[best])
        return Words(question.options[best], question.letters[best], probs.tolist(), False, 1)

    def report(self, shot: Shot, gate: Gate) -> FrameReport:
        confidence = None if shot.hand is None else shot.hand.confidence
        token, picture = self.has_token(shot, gate), gate.keeps_picture(shot.hand)
        return FrameReport(shot.index, shot.time, confidence, token, picture)

    def boxes(self, text: str, shot: Shot) -> list[list[int]]:
        scale = self.prompter.layout.box_scale
        return (
            [[round(value) for value in box] for box in pixel_boxes(text, scale, shot.size)] if scale else []
        )

    def check_fits(self, ids: Ids, frames: int) -> None:
        context = self.runner.shape.context
        if len(ids) >= context:
            raise InputError(
                f"The question and {frames} frames take at least {len(ids):,} tokens, and the model's "
                f"context is {context:,}. Use fewer --frames or a shorter question."
            )
