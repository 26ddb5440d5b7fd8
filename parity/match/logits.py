"""Compare a sample's logits with those of the full-precision model on deixis's own input."""

from collections.abc import Sequence

import torch

from deixis.models.reference.runner import ReferenceRunner, answerer_on
from deixis.models.source import Source
from deixis.parity.match.findings import Finding, changed
from deixis.parity.match.hands import hand_tokens
from deixis.parity.match.sample import Sample
from deixis.runtime.inputs.prompt import Question, Slot
from deixis.runtime.inputs.sampled_clip import SampledClip
from deixis.runtime.scores import kl, relative_error
from deixis.runtime.types import Floats

TOLERANCE, MAX_KL = 0.04, 0.01
"""A model that ran in bf16 is within these."""


def compare_logits(
    theirs: Floats,
    sample: Sample,
    source: Source,
    sampled: SampledClip,
    question: Question,
    hands: Sequence[bool],
    joints: Floats | None,
) -> Finding:
    """With no hand tokens in the sample, the logits are also what shows how the joints were flattened."""
    if len(theirs) != (size := source.architecture.decoder.vocabulary):
        return Finding("logits", "differs", f"The sample has {len(theirs):,} logits, and the model {size:,}.")
    if any(hands) and joints is None:
        return Finding("logits", "unchecked", "They need the joints, in the sample or as --keypoints.")
    runner = ReferenceRunner(source, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    model = answerer_on(runner, source)
    slots = [Slot(each.time, hand) for each, hand in zip(sampled.samples, hands, strict=True)]
    ids = model.prompter.build(question, slots, sampled.duration)
    visual = runner.encode_frames(model.pixels.grouped([each.picture for each in sampled.samples]))

    def distances(flatten: str) -> tuple[float, float]:
        tokens = (
            () if joints is None else hand_tokens(joints, source, changed(source.hint, {"flatten": flatten}))
        )
        ours = model.prefill(ids, visual, list(map(runner.place, tokens)))
        return relative_error(theirs - theirs.mean(), ours - ours.mean()), kl(theirs, ours)

    found, changes = distances(source.hint.flatten), {}
    if joints is not None and sample.hand_tokens is None:
        other = "by_axis" if source.hint.flatten == "by_joint" else "by_joint"
        if (flipped := distances(other))[0] < found[0] / 2:
            found, changes = flipped, {"flatten": other}
    figures = f"a relative error of {found[0]:.2g} and a KL of {found[1]:.2g}"
    if not (found[0] <= TOLERANCE and found[1] <= MAX_KL):
        cause = "Your code ran other weights, or a forward pass of its own, or was in training mode."
        return Finding("logits", "differs", f"The input is the same, and they differ by {figures}. {cause}")
    if changes:
        return Finding(
            "logits", "mended", "They show that the joints are flattened in the other order.", changes
        )
    return Finding("logits", "same", f"They are within {figures}.")
