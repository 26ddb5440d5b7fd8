"""Infer the templates of a prompt layout from the text of one prompt."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix

from deixis.parity.match.findings import Inexpressible
from deixis.parity.match.markers import VIDEO_END, Gap
from deixis.runtime.inputs.layout import PLACEHOLDER, PromptLayout, fill
from deixis.runtime.inputs.prompt import Question

Values = dict[str, str]
Texts = dict[str, str]
"""Some of a `PromptLayout`'s fields."""

_NUMBER = re.compile(r"(\d\d:\d\d|\d+\.\d(?!\d)|\d+)")


@dataclass(frozen=True)
class Inference:
    """`layout` is the one in force, and decides wherever the text can be divided in several ways."""

    layout: PromptLayout
    question: Question
    frames: Sequence[Values]
    hands: Sequence[Values]
    """For each of `frames`. Of a pair, they are those of its first frame with a hand."""
    clip: Values
    special: re.Pattern[str]
    """Matches any of the tokenizer's special tokens."""

    def layouts(self, first: str, gaps: Sequence[Gap]) -> list[Texts]:
        """The fields that must change, for each way to read the text. The fewest changes come first."""
        now = self.layout.model_dump() | {"opening": self.opening(self.layout)}
        found = [
            {key: text for key, text in (texts | self._around_frames(head, tail)).items() if text != now[key]}
            for texts, head, tail in self._between_frames(first, gaps)
        ]
        return sorted(found, key=len)

    @staticmethod
    def opening(layout: PromptLayout) -> str:
        return layout.opening.replace("{system}", layout.system)

    def _between_frames(self, first: str, gaps: Sequence[Gap]) -> Iterator[tuple[Texts, str, str]]:
        """Each reading of the text around frames and hands, with what it leaves before and after them."""
        now, last, inner = self.layout, gaps[-1], list(zip(gaps, self.frames[1:], strict=False))
        bare = _template([(gap.text, values) for gap, values in inner if gap.after_hand is None], "frames")
        after = _template(
            [(gap.after_hand, values) for gap, values in inner if gap.after_hand is not None], "frames"
        )
        with_hand = (pair for pair in zip(gaps, self.hands, strict=True) if pair[0].after_hand is not None)
        before = _template([(gap.text, values) for gap, values in with_hand], "hands")
        seen = [each for each in (bare, after) if each is not None]
        for opener in _suffixes(seen[0] if seen else now.frame_open):
            if not first.endswith(shown := fill(opener, **self.frames[0])) or not all(
                each.endswith(opener) for each in seen
            ):
                continue
            closers = _prefixes(now.frame_close) if bare is None else [bare.removesuffix(opener)]
            hand_closers = _prefixes(now.hand_close) if after is None else [after.removesuffix(opener)]
            for closer, hand_closer in product(closers, hand_closers):
                tail, start = (
                    (last.text, closer) if last.after_hand is None else (last.after_hand, hand_closer)
                )
                start += VIDEO_END * bool(now.video_end)
                if tail.startswith(start) and (before is None or before.startswith(closer)):
                    texts = {"frame_open": opener, "frame_close": closer}
                    if before is not None:
                        texts |= {"hand_open": before.removeprefix(closer), "hand_close": hand_closer}
                    yield texts, first.removesuffix(shown), tail.removeprefix(start)

    def _around_frames(self, head: str, tail: str) -> Texts:
        text, texts = self.question.text, Texts()
        if text not in head + tail:
            raise Inexpressible(f"The sample's prompt doesn't hold the question {text!r} as it was given.")
        before, _, rest = tail.partition(text) if (last := text in tail) else head.rpartition(text)
        if self.question.options:
            texts, rest = self._options(rest)
        if last:
            opening, intro = self._intro(head)
            end = self._turn_end(rest) if texts else 0
            instruction, closing = rest[:end], f"{before}{{question}}{rest[end:]}"
        else:
            rest, intro = self._intro(rest)
            instruction = rest.removesuffix("\n") if texts else ""
            opening, closing = f"{before}{{question}}{rest[len(instruction) :]}", tail
        if texts:
            closing, prefix = self._answer_prefix(closing)
            texts |= {"instruction": instruction, "answer_prefix": prefix}
        return texts | {"opening": opening, "intro": intro, "closing": closing}

    def _options(self, text: str) -> tuple[Texts, str]:
        """How the options are written in the text after the question, and what follows the last."""
        leads = []
        for letter, option in zip(self.question.letters, self.question.options, strict=True):
            match = re.match(
                rf"(.*?(?<![A-Za-z]){letter}(?![A-Za-z]).*?){re.escape(option)}", text, re.DOTALL
            )
            if match is None:
                raise Inexpressible(f"The sample's prompt doesn't list {option!r} under the letter {letter}.")
            leads.append(match[1])
            text = text[match.end() :]
        between = "{letter}".join(leads[1].rsplit("B", 1))
        lead = next(each for each in _suffixes(between) if leads[0].endswith(each.replace("{letter}", "A")))
        trail = between.removesuffix(lead)
        if not text.startswith(trail):
            raise Inexpressible("The sample writes its first or its last option otherwise than the rest.")
        label = leads[0].removesuffix(lead.replace("{letter}", "A"))
        return {"options_label": label, "option": f"{lead}{{text}}{trail}"}, text.removeprefix(trail)

    def _intro(self, text: str) -> tuple[str, str]:
        """Splits off the sentence about the whole clip that a text may end with."""
        if self.layout.intro and text.endswith(shown := fill(self.layout.intro, **self.clip)):
            return text.removesuffix(shown), self.layout.intro
        start = max((match.end() for match in self.special.finditer(text)), default=0)
        start = max(start, len(commonprefix([text, self.opening(self.layout)])))
        names = {value: name for name, value in self.clip.items()}
        values = re.compile(rf"(?<![\w:])({'|'.join(map(re.escape, names))})(?![\w:])")
        if not (match := values.search(text, start)):
            return text, ""
        start = max(start, text.rfind("\n", 0, match.start()) + 1)
        return text[:start], values.sub(lambda each: f"{{{names[each[0]]}}}", text[start:])

    @property
    def _ending(self) -> str:
        """What ends the user's turn and starts the model's, in the layout in force."""
        ending = self.layout.closing.rpartition("{question}")[2]
        return ending[match.start() :] if (match := self.special.search(ending)) else ending

    def _turn_end(self, text: str) -> int:
        if self._ending in text:
            return text.index(self._ending)
        return match.start() if (match := self.special.search(text)) else len(text)

    def _answer_prefix(self, closing: str) -> tuple[str, str]:
        if self._ending in closing:
            end = closing.rindex(self._ending) + len(self._ending)
            return closing[:end], closing[end:]
        prefix = self.layout.answer_prefix * closing.endswith(self.layout.answer_prefix)
        return closing.removesuffix(prefix), prefix


def _template(texts: Sequence[tuple[str, Values]], what: str) -> str | None:
    """The one that gives each text from its frame's values. None if there is no text."""
    if not texts:
        return None
    split, parts = [_NUMBER.split(text) for text, _ in texts], []
    for column in zip(*split, strict=False):
        names = [
            n for n in texts[0][1] if all(part == v[n] for part, (_, v) in zip(column, texts, strict=True))
        ]
        parts.append(f"{{{names[0]}}}" if names else column[0])
    template = "".join(parts)
    for text, values in texts:
        if set(PLACEHOLDER.findall(template)) - set(values) or fill(template, **values) != text:
            raise Inexpressible(
                f"The text around the sample's {what} changes by more than the frame's number, index or time "
                f"as mm:ss or in seconds: it is {texts[0][0]!r} in one place and {text!r} in another."
            )
    return template


def _suffixes(text: str) -> list[str]:
    """From the longest to the empty one, and none that starts within a placeholder."""
    inside = {at for match in PLACEHOLDER.finditer(text) for at in range(match.start() + 1, match.end())}
    return [text[start:] for start in range(len(text) + 1) if start not in inside]


def _prefixes(text: str) -> list[str]:
    return [text[:end] for end in range(len(text), -1, -1)]
