"""Calibration prompts: frames, hand tokens and questions, interleaved as the runtime does it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from deixis.calib.datasets.calibration_set import CalibrationSet
from deixis.calib.datasets.default_questions import draw_question
from deixis.calib.datasets.items import Item
from deixis.calib.datasets.viewing import Viewer
from deixis.models.reference.blocks import Places
from deixis.models.training.packing import Tree, tree_mask
from deixis.runtime.generate.answerer import Answerer
from deixis.runtime.hands.gate import Gate
from deixis.runtime.hands.hand import HandSource
from deixis.runtime.inputs.positions import positions_of
from deixis.runtime.inputs.prompt import Question, embed
from deixis.runtime.inputs.sampled_clip import SampledClip
from deixis.runtime.types import Floats, Progress

TEXT = 0
_FRAMES = 64
"""Encoded in all, or twice the longest prompt's if that is more."""
_QUESTIONS, _OWN_QUESTIONS, _FEWEST_DRAWN = 128, 4, 32
_LONGEST_REPLY = 200
"""In characters."""

Asked = tuple[SampledClip, Question, str]
"""A prompt, and the reply that follows it."""


@dataclass(frozen=True, eq=False)
class Pack:
    """The prompts about one video as a tree, which holds a prefix that they share once."""

    rows: Floats
    positions: NDArray[np.int64]
    parents: NDArray[np.int64]
    kinds: NDArray[np.int64]
    """`VISUAL`, `HAND` or `TEXT`."""
    answers: NDArray[np.int64]
    """The rows from which a token of an answer is read."""

    @property
    def longest(self) -> int:
        """The tokens of its longest prompt."""
        lengths = [0] * (len(self.parents) + 1)  # The last is for the root, whose number is -1.
        for node, parent in enumerate(self.parents.tolist()):
            lengths[node] = lengths[parent] + 1
        return max(lengths)

    def places(self, device: torch.device) -> Places:
        arrays = self.positions, tree_mask(self.parents.tolist())
        return Places(*(torch.from_numpy(each).to(device) for each in arrays))


def make_packs(
    calibration_set: CalibrationSet,
    model: Answerer,
    estimator: Callable[[], HandSource | None],
    progress: Progress,
) -> Iterator[Pack]:
    """One video gives a prompt of full length, and the others share the rest. Each gives short ones too."""
    rng, videos, full = np.random.default_rng(0), calibration_set.videos, model.sampling.frames
    share = int(np.clip((max(_FRAMES, 2 * full) - full) // max(len(videos) - 1, 1), 1, full))
    own = sum(min(len(items), _OWN_QUESTIONS) for items in videos.values())
    drawn, needs_long = -(-max(_QUESTIONS - own, _FEWEST_DRAWN) // len(videos)), True
    for done, (video, items) in enumerate(videos.items()):
        progress("Encoding the calibration videos", done, len(videos))
        sampling = model.sampling.with_frames(full if needs_long else share)
        viewer = Viewer(sampling, model.pixels, model.hands.accepted, estimator)
        items = items[:_OWN_QUESTIONS]
        sampled_clips = viewer.view(video, items)
        needs_long &= 2 * len(sampled_clips[0].samples) <= full
        asked = [
            (sampled, item.question, _reply(item))
            for sampled, item in zip(sampled_clips, items, strict=False)
        ]
        lengths = _lengths(sampled_clips[0], rng)
        asked += [(lengths[n % len(lengths)], *draw_question(rng)) for n in range(drawn)]
        model.forget()
        for samples in dict.fromkeys(len(sampled.samples) for sampled, *_ in asked):
            yield pack(model, [each for each in asked if len(each[0].samples) == samples])


def pack(model: Answerer, asked: Sequence[Asked]) -> Pack:
    tree, gate, answers = Tree(), Gate(model.hands.tau), list[int]()
    found: dict[int, tuple[Floats, int]] = {}
    for sampled, question, reply in asked:
        prompt = model.prompt(sampled, question, gate)
        ids = np.concatenate([prompt, np.array(model.prompter.encode(reply), np.int64)])
        visual, hands = (list(map(model.runner.read, each)) for each in model.encode(sampled, gate))
        rows = embed(ids, model.runner.table, visual, hands)
        positions = positions_of(ids, model.runner.shape.position_grid)
        nodes = tree.add([row.tobytes() for row in rows], positions.tolist())
        for node, row, kind in zip(nodes, rows, np.minimum(ids, TEXT), strict=True):
            if node not in found:
                found[node] = row.copy(), kind
        answers += nodes[len(prompt) - 1 :]
    rows, kinds = map(np.array, zip(*found.values(), strict=True))
    return Pack(rows, np.array(tree.positions), np.array(tree.parents), kinds, np.unique(answers))


def _reply(item: Item) -> str:
    in_words = item.is_open or (item.referral and not item.referral.boxes)
    return f" {item.answer[:_LONGEST_REPLY]}" if in_words and item.answer else ""


def _lengths(sampled: SampledClip, rng: np.random.Generator) -> list[SampledClip]:
    """All of its frames, and then a few and one of them."""
    samples = sampled.samples
    picks = [sorted(rng.choice(len(samples), n, replace=False)) for n in (3, 1) if 2 * n < len(samples)]
    return [sampled, *(replace(sampled, samples=tuple(samples[at] for at in each)) for each in picks)]
