"""Golden data: probes, and what the full-precision model made of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.prompt import Ids, Prompter, Question, Slot, Tokens
from deixis.runtime.types import Floats, Picture, Settings


class Probe(Settings):
    """A question about some of the golden pictures, a second apart. `hands` names each one's joints."""

    question: str
    options: tuple[str, ...] = ()
    pictures: tuple[int, ...]
    hands: tuple[int | None, ...]
    continuation: tuple[int, ...] = ()
    """The reference's first greedy tokens, fed back one at a time."""

    def ids(self, prompter: Prompter) -> Ids:
        """If frames come in pairs, each picture stands for a pair, whose second frame has the hand."""
        hands = [each for hand in self.hands for each in [None] * (prompter.group - 1) + [hand]]
        slots = [Slot(time, hand is not None) for time, hand in enumerate(hands)]
        return prompter.build(Question(self.question, self.options), slots, len(slots))

    def tokens(self, visual: Sequence[Tokens], hands: Sequence[Tokens]) -> tuple[list[Tokens], list[Tokens]]:
        """Of the golden pictures' and hands' tokens, those that its prompt has places for."""
        return [visual[n] for n in self.pictures], [hands[n] for n in self.hands if n is not None]


_PROBES = TypeAdapter(tuple[Probe, ...])


@dataclass(frozen=True, eq=False)
class Golden:
    """`logits` has a row for each probe's prompt and for each token of its continuation, in order."""

    probes: Sequence[Probe]
    pictures: NDArray[np.uint8]
    joints: Floats
    visual: Floats
    hands: Floats
    logits: Floats

    def arrays(self) -> dict[str, Any]:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return arrays | {"probes": np.frombuffer(_PROBES.dump_json(tuple(self.probes)), np.uint8)}

    def within(self, prompter: Prompter, context: int) -> "Golden":
        """Without the probes that are too long for a bundle's context."""
        fits = [len(probe.ids(prompter)) + len(probe.continuation) <= context for probe in self.probes]
        rows = np.repeat(fits, [1 + len(probe.continuation) for probe in self.probes])
        return replace(self, probes=tuple(compress(self.probes, fits)), logits=self.logits[rows])

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **self.arrays())


def encoder_inputs(pictures: NDArray[np.uint8], pixels: PixelRule) -> list[Picture]:
    """One for each golden picture. In a pair, the next picture follows it."""
    resized = [pixels.resize(picture) for picture in pictures]
    steps = [(first + step) % len(resized) for first in range(len(resized)) for step in range(pixels.group)]
    return pixels.grouped([resized[at] for at in steps])


def golden_from(arrays: Mapping[str, Any]) -> Golden:
    values = {field.name: arrays[field.name] for field in fields(Golden)}
    return Golden(_PROBES.validate_json(values.pop("probes").tobytes()), **values)


def read_golden(path: Path) -> Golden:
    with np.load(path, allow_pickle=False) as file:
        return golden_from(file)
