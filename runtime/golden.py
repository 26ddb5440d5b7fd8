"""Golden data: probes, and what the full-precision model made of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from deixis.runtime.prompt import Ids, Prompter, Question, Slot, embed
from deixis.runtime.types import Floats, Settings, Table


class Probe(Settings):
    """A question about some of the golden pictures, a second apart. `hands` names each one's joints."""

    question: str
    options: tuple[str, ...] = ()
    pictures: tuple[int, ...]
    hands: tuple[int | None, ...]
    continuation: tuple[int, ...] = ()
    """The reference's first greedy tokens, fed back one at a time."""

    def ids(self, prompter: Prompter) -> Ids:
        slots = [Slot(time, hand is not None) for time, hand in enumerate(self.hands)]
        return prompter.build(Question(self.question, self.options), slots, len(slots))

    def embeddings(self, prompter: Prompter, table: Table, visual: Floats, hands: Floats) -> Floats:
        seen = [hands[hand] for hand in self.hands if hand is not None]
        return embed(self.ids(prompter), table, [visual[picture] for picture in self.pictures], seen)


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

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **self.arrays())


def golden_from(arrays: Mapping[str, Any]) -> Golden:
    values = {field.name: arrays[field.name] for field in fields(Golden)}
    return Golden(_PROBES.validate_json(values.pop("probes").tobytes()), **values)


def read_golden(path: Path) -> Golden:
    with np.load(path, allow_pickle=False) as file:
        return golden_from(file)
