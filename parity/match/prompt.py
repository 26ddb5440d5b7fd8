"""Compare a sample's prompt with deixis's, and find the settings that would make them equal."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import get_args

import numpy as np
from pydantic import ValidationError
from tokenizers import Tokenizer

from deixis.errors import InputError
from deixis.models.checkpoint.hint import Hint
from deixis.models.families.architecture import Architecture, Newline
from deixis.parity.match.findings import Changes, Finding, Inexpressible, changed
from deixis.parity.match.markers import as_marked, as_text, mark_frames, mark_hands, split_text
from deixis.parity.match.sample import Sample
from deixis.parity.match.templates import Inference, Texts
from deixis.runtime.inputs.layout import clip_values, frame_values, group_values
from deixis.runtime.inputs.pixels import in_groups
from deixis.runtime.inputs.prompt import Ids, Question, Slot
from deixis.runtime.inputs.sampled_clip import SampledClip

_TRIES = 8
_IN_WORDS = {
    "system": "the system prompt",
    "opening": "the text that opens the prompt",
    "question_position": "the question's place",
    "question_label": "the text before the question",
    "intro": "the sentence about the whole clip",
    "frame_label": "the label of each frame",
    "frame_open": "the text before each frame",
    "photo_open": "the text before a photo",
    "frame_close": "the text after each frame",
    "newline": "the newline tokens among the visual tokens",
    "hand_open": "the text before a hand token",
    "hand_close": "the text after a hand token",
    "options_label": "the text before the options",
    "option": "how the options are written",
    "instruction": "the instruction after the options",
    "closing": "the text that closes the prompt",
    "answer_prefix": "the start of the reply",
    "answer_letter": "how the reply writes its letter",
}
"""In the order in which they stand in a prompt."""


@dataclass
class PromptMatch:
    """One sample's prompt beside deixis's.

    `hands` says which frames have a hand token: at first by deixis's gate, and after `compare` in the sample.
    `texts` then has both prompts.
    """

    sample: Sample
    sampled: SampledClip
    question: Question
    hands: list[bool]
    hint: Hint
    describe: Callable[[Hint], Architecture]
    tokenizer: Tokenizer
    texts: dict[str, str] = field(default_factory=dict)

    def compare(self) -> Finding:
        self.texts = {"sample": as_text(self.sample.ids, self.tokenizer), "deixis": self._text({})}
        try:
            changes, theirs = self._marked()
            self.texts = {"sample": as_text(theirs, self.tokenizer), "deixis": self._text({})}
            if not np.array_equal(self.build(changes), theirs):
                changes |= self._infer(theirs, changes)
        except Inexpressible as error:
            return Finding("prompt", "differs", str(error))
        if not (changes := changes | self._answer_letter()):
            return Finding("prompt", "same", f"All {len(theirs):,} tokens are equal.")
        parts = [words for key, words in _IN_WORDS.items() if changes.get(key) is not None]
        return Finding("prompt", "mended", f"The prompts differ in {'; '.join(parts)}.", changes)

    def build(self, changes: Changes) -> Ids:
        """deixis's prompt with those settings, and with hand tokens where the sample has them."""
        architecture = self._described(changes)
        prompter = architecture.prompter(self.tokenizer.to_str())
        slots = [Slot(each.time, hand) for each, hand in zip(self.sampled.samples, self.hands, strict=True)]
        return as_marked(prompter.build(self.question, slots, self.sampled.duration), architecture)

    def _described(self, changes: Changes) -> Architecture:
        return self.describe(changed(self.hint, changes))

    def _text(self, changes: Changes) -> str:
        return as_text(self.build(changes), self.tokenizer)

    def _marked(self) -> tuple[Changes, Ids]:
        """The sample's ids with its placeholders found, and any setting that their number calls for."""
        newlines = get_args(Newline) if self._described({}).vision.pooling else ()
        faults = []
        for changes in ({}, *({"newline": each} for each in newlines)):
            architecture = self._described(changes)
            try:
                ids = mark_frames(self.sample.ids, architecture, self.hands)
            except Inexpressible as error:
                faults.append(error)
                continue
            unknown = {token for token in ids.tolist() if token >= self.tokenizer.get_vocab_size()}
            possible = {*self.tokenizer.get_added_tokens_decoder(), *unknown} - set(self.build({}).tolist())
            given = self.sample.hand_token_id
            ids, self.hands = mark_hands(ids, architecture.vision, self.hands, possible, given)
            return changes, ids
        raise faults[0]

    def _infer(self, theirs: Ids, known: Changes) -> Changes:
        architecture, samples = self._described(known), self.sampled.samples
        special = [t.content for t in self.tokenizer.get_added_tokens_decoder().values() if t.special]
        layout, group = architecture.prompt, architecture.vision.group
        photo = len(samples) == 1 and layout.photo_open is not None
        firsts = [max(each, key=self.hands.__getitem__) for each in in_groups(range(len(samples)), group)]
        inference = Inference(
            layout.model_copy(update={"frame_open": layout.photo_open}) if photo else layout,
            self.question,
            group_values([sample.time for sample in samples], group),
            [frame_values(index, samples[index].time) for index in firsts],
            clip_values(len(samples), self.sampled.duration),
            re.compile("|".join(map(re.escape, special))),
        )
        first, gaps = split_text(theirs, architecture.vision.tokens, self.tokenizer)
        self._refuse_an_answer(theirs, architecture.prompt.stop_ids)
        same_text = self.texts["sample"] == self._text(known)
        for texts in [] if same_text else inference.layouts(first, gaps)[:_TRIES]:
            if photo and "frame_open" in texts:
                texts["photo_open"] = texts.pop("frame_open")
            with suppress(InputError, ValidationError):  # Such as braces in the text.
                for changes in (self._plainest(texts, known, inference), texts):
                    if np.array_equal(self.build(known | changes), theirs):
                        return changes
                same_text |= self.texts["sample"] == self._text(known | texts)
        if same_text:
            raise Inexpressible(
                "The sample's text can be matched, but not its tokens. Its code uses another tokenizer, or "
                "tokenizes pieces of the text separately."
            )
        raise Inexpressible("The sample's text doesn't repeat around each frame as deixis's templates do.")

    def _refuse_an_answer(self, theirs: Ids, stops: Sequence[int]) -> None:
        ending = theirs[-2:] if self.tokenizer.decode(theirs[-1:].clip(0).tolist()).isspace() else theirs[-1:]
        if ending[0] in stops:
            raise InputError(
                "The sample ends with a finished turn, so it holds an answer or lacks the start of one. Save "
                "its labels with it, or save a prompt that was made with add_generation_prompt=True."
            )

    def _plainest(self, texts: Texts, known: Changes, inference: Inference) -> Changes:
        """The same layout by the narrower settings, such as `system` in place of the whole `opening`."""
        changes: Changes = dict(texts)
        bare = self._described(known | {"frame_label": "", "frame_open": None}).prompt.frame_open
        if changes.get("frame_open", "").endswith(bare) and "frame_open" in changes:
            changes |= {"frame_label": changes["frame_open"].removesuffix(bare), "frame_open": None}
        if {"opening", "closing"} & texts.keys():
            layout = inference.layout
            wanted = texts.get("opening", inference.opening(layout)), texts.get("closing", layout.closing)
            for narrow in self._narrow_settings(wanted, known, inference):
                layout = self._described(known | narrow).prompt
                if (inference.opening(layout), layout.closing) == wanted:
                    changes |= narrow
                    break
        return {key: value for key, value in changes.items() if value != getattr(self.hint, key)}

    def _narrow_settings(
        self, wanted: tuple[str, str], known: Changes, inference: Inference
    ) -> Iterator[Changes]:
        """The system prompts and question labels that the family's own texts might hold to give `wanted`."""
        first = "{question}" in wanted[0]
        own: Changes = {"opening": None, "closing": None, "question_position": "first" if first else "last"}
        layout = self._described(known | own | {"system": "x", "question_label": ""}).prompt
        before, _, after = layout.opening.partition("{system}")
        system = wanted[0].removeprefix(before).partition(after.partition("{question}")[0][:8])[0]
        lead = (after if first else layout.closing).partition("{question}")[0]
        asked = wanted[not first].partition("{question}")[0]
        labels = {"", asked.removeprefix(lead), asked.rpartition(lead[-6:] or "\0")[2]}
        for each, label in product([self.hint.system, "", system], sorted(labels, key=len)):
            yield own | {"system": each, "question_label": label}

    def _answer_letter(self) -> Changes:
        """A training sample's reply shows how the model writes a letter."""
        written = self.tokenizer.decode(self.sample.reply[:1].clip(0).tolist())
        if written.strip() not in tuple(self.question.letters):
            return {}
        template = written.replace(written.strip(), "{letter}")
        return {} if template == self._described({}).prompt.answer_letter else {"answer_letter": template}
