"""Which part of a bundle is to blame: swap its parts in one at a time, and see how far the answer moves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from deixis.calib.datasets.items import QuestionSet
from deixis.errors import MismatchError
from deixis.parity.scoring.reference_file import ReferenceFile, Trace
from deixis.parity.scoring.replies import Evaluator, Reply
from deixis.runtime.bundle.rotation import Rotation
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.sampled_clip import SampledClip
from deixis.runtime.scores import kl
from deixis.runtime.types import Floats

_TRACES = 12
_FRAMES = 2
PROMPT = "gate or prompt"


@dataclass(frozen=True)
class Blame:
    """`kl` is the mean KL that each part causes alone, on a few of the questions."""

    part: str
    kl: dict[str, float]


def take_traces(
    evaluator: Evaluator, questions: QuestionSet, replies: Mapping[str, Reply]
) -> tuple[list[Trace], dict[str, Floats]]:
    """From the reference: questions spread over the videos, each on its frames with the surest hands."""
    model, gate = evaluator.answerer, Gate(evaluator.gate.tau)
    traces: list[Trace] = []
    arrays: dict[str, Floats] = {}
    for items in questions.by_video[:: -(-len(questions.by_video) // _TRACES)]:
        (sampled,) = evaluator.view(items[:1], replies)
        surest = sorted(sampled.samples, key=lambda sample: -(sample.hand.confidence if sample.hand else 0))
        sampled = _only(sampled, samples := sorted(sample.index for sample in surest[:_FRAMES]))
        model.forget()
        ids, (visual, hands) = model.prompt(sampled, items[0].question, gate), model.encode(sampled, gate)
        parts = {
            "visual": [model.runner.read(frame) for frame in visual],
            "hands": [model.runner.read(hand)[0] for hand in hands],
            "joints": model.joints(sampled, gate),
        }
        for name, values in (parts | {"logits": [model.prefill(ids, visual, hands)]}).items():
            arrays[f"{name}.{len(traces)}"] = np.array(values, np.float32)
        traces.append(Trace(id=items[0].id, samples=samples, ids=ids.tolist()))
    return traces, arrays


def find_blame(
    evaluator: Evaluator,
    questions: QuestionSet,
    reference: ReferenceFile,
    rotation: Rotation | None,
    prompts_differ: bool,
    others: Mapping[str, float],
) -> Blame:
    """`others` has the KL of parts that were measured elsewhere. `rotation` is the bundle's."""
    turn = rotation.apply if rotation else np.asarray
    model, items = evaluator.answerer, {item.id: item for item in questions.items}
    replies = {reply.id: reply for reply in reference.header.replies}
    found: dict[str, list[float]] = {"vision encoder": [], "keypoint adapter": [], "decoder": []}
    for number, trace in enumerate(reference.header.traces):
        parts = ("visual", "hands", "joints", "logits")
        *tokens, joints, (logits,) = (list(reference.arrays[f"{name}.{number}"]) for name in parts)
        visual, hands = ([model.runner.place(turn(rows)) for rows in each] for each in tokens)
        sampled, ids = (
            _only(evaluator.view([items[trace.id]], replies)[0], trace.samples),
            np.array(trace.ids),
        )
        model.forget()
        part = "decoder"
        try:
            alone = model.prefill(ids, visual, hands)
            found[part].append(kl(logits, alone))
            part = "vision encoder"
            if len(pictures := model.pixels.grouped([s.picture for s in sampled.samples])) == len(visual):
                ours = model.runner.encode_frames(pictures)
                found[part].append(kl(alone, model.prefill(ids, ours, hands)))
            part = "keypoint adapter"
            if model.hands.adapter:
                found[part].append(kl(alone, model.prefill(ids, visual, model.runner.encode_hands(joints))))
        except MismatchError:
            found[part].append(float("inf"))
    means = {part: fmean(values) for part, values in found.items() if values} | dict(others)
    return Blame(PROMPT if prompts_differ else max(means, key=lambda part: means[part]), means)


def _only(sampled: SampledClip, indices: list[int]) -> SampledClip:
    return replace(sampled, samples=tuple(sample for sample in sampled.samples if sample.index in indices))
