"""Replay a bundle's golden data through a runner."""

from dataclasses import dataclass

import numpy as np

from deixis.errors import MismatchError
from deixis.runtime.backends.runner import Runner, Steps
from deixis.runtime.backends.segments import Embeddings
from deixis.runtime.bundle.files import GOLDEN, Bundle
from deixis.runtime.bundle.golden import Golden, encoder_inputs, read_golden
from deixis.runtime.hands.registry import hand_graphs
from deixis.runtime.inputs.prompt import interleave
from deixis.runtime.scores import kl, relative_error
from deixis.runtime.types import Progress, quiet

HAND_ERROR = 0.01
"""How far from its golden outputs a hand estimator's graph may be."""
_Measured = tuple[str, str, float, float]
"""A part, what was measured of it, the value and its limit."""


@dataclass(frozen=True)
class Check:
    part: str
    measure: str
    value: float
    limit: float
    passed: bool


@dataclass(frozen=True)
class Verification:
    passed: bool
    provider: str
    checks: list[Check]

    def require(self, what: str, mend: str) -> None:
        """Raises `MismatchError` unless every check passed."""
        failures = "; ".join(
            f"{check.part}: {check.measure} {check.value:.3g}, over the limit of {check.limit:g}"
            for check in self.checks
            if not check.passed
        )
        if failures:
            raise MismatchError(f"{what} doesn't match the full-precision model ({failures}). {mend}")


def replay_vision(bundle: Bundle, runner: Runner) -> Verification:
    """Only the vision encoder's part of `replay`."""
    golden = read_golden(bundle.path(GOLDEN))
    return _judged(_measure_vision(bundle, golden, runner)[1], runner)


def replay(
    bundle: Bundle, runner: Runner, progress: Progress = quiet, decoder_alone: bool = True
) -> Verification:
    """Each part alone on the reference's inputs, so that a failure names its part; then the whole chain.

    Without `decoder_alone` it takes half the time, and the whole chain must keep to the decoder's limits.
    """
    golden, manifest = read_golden(bundle.path(GOLDEN)), bundle.manifest
    prompter, limits = bundle.prompter(), manifest.limits

    measured = _measure_estimator(bundle, runner, progress)
    progress("Checking the vision encoder", 0, 1)
    frames, vision = _measure_vision(bundle, golden, runner)
    measured += vision
    if hands := runner.encode_hands(list(golden.joints) if manifest.hands.adapter else []):
        worst = max(map(relative_error, golden.hands, map(runner.read, hands)))
        measured.append(("keypoint adapter", "relative error", worst, limits.adapter_error))
    inputs = [(frames, hands)]
    if decoder_alone:
        inputs.insert(0, (list(map(runner.place, golden.visual)), list(map(runner.place, golden.hands))))
    sequences: list[Steps] = [
        [interleave(probe.ids(prompter), *probe.tokens(*tokens)), *([token] for token in probe.continuation)]
        for tokens in inputs
        for probe in golden.probes
    ]
    results = np.split(runner.run_all(sequences, progress), len(inputs))
    # KL says little of a model that is unsure of everything, or sure of everything. The logits still do.
    centred = (logits - logits.mean(-1, keepdims=True) for logits in (golden.logits, results[0]))
    part = "decoder" if decoder_alone else "whole model"
    measured.append((part, "relative error", relative_error(*centred), limits.logits_error))
    if decoder_alone:
        measured.append((part, "mean KL", kl(golden.logits, results[0]), limits.kl))
    measured.append(("whole model", "mean KL", kl(golden.logits, results[-1]), limits.kl))
    return _judged(measured, runner)


def _measure_estimator(bundle: Bundle, runner: Runner, progress: Progress) -> list[_Measured]:
    """A light graph is left out: it runs in fp32 on the CPU, or TensorRT checks it at its first use."""
    measured = []
    for graph in (graph for graph in hand_graphs(bundle) if graph.heavy):
        progress("Checking the hand estimator", 0, 1)
        outputs = runner.hand_network(bundle, graph, None)(graph.golden_picture())
        worst = float(np.max(list(map(relative_error, graph.golden_outputs(bundle), outputs))))
        measured.append((f"hand estimator ({graph.name})", "relative error", worst, HAND_ERROR))
    return measured


def _measure_vision(
    bundle: Bundle, golden: Golden, runner: Runner
) -> tuple[list[Embeddings], list[_Measured]]:
    manifest = bundle.manifest
    frames = runner.encode_frames(encoder_inputs(golden.pictures, manifest.pixels))
    visual = np.stack([runner.read(frame) for frame in frames])
    tokens = (each.reshape(-1, manifest.shape.width) for each in (golden.visual, visual))
    worst_frame, worst_token = (
        max(map(relative_error, golden.visual, visual)),
        max(map(relative_error, *tokens)),
    )
    return frames, [
        ("vision encoder", "relative error", worst_frame, manifest.limits.vision_error),
        ("vision encoder", "worst token", worst_token, manifest.limits.token_error),
    ]


def _judged(measured: list[_Measured], runner: Runner) -> Verification:
    checks = [Check(part, measure, value, limit, value <= limit) for part, measure, value, limit in measured]
    return Verification(all(check.passed for check in checks), runner.provider, checks)
