"""`deixis export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from deixis.cli import options as shared
from deixis.cli import questions as reading
from deixis.cli.console import progress, say, say_json, say_next, tell
from deixis.cli.search import show_search
from deixis.cli.verify import show_verification
from deixis.errors import InputError

if TYPE_CHECKING:
    from deixis.calib.datasets.items import QuestionSet
    from deixis.export.pipeline import Exported


def export(
    model: shared.Model,
    output: Annotated[Path, Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")],
    adapter: shared.Adapter = None,
    backend: shared.Backend = None,
    device: Annotated[str | None, Option(metavar="NAME", help=shared.DEVICE_HELP)] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp32|fp16|int8|w8a8|fp8|int4|nvfp4|auto",
            help=f"auto finds the smallest that passes parity on --calib. {shared.PRECISION_HELP}",
        ),
    ] = None,
    calib: Annotated[
        Path | None,
        Option(metavar="QUESTIONS", help="A question file or a folder of videos, to calibrate on."),
    ] = None,
    videos: reading.Videos = None,
    field: reading.Field = None,
    answers: reading.Answers = None,
    skip_bad_rows: reading.SkipBadRows = False,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="A precision for each layer, as `deixis recipe` prints it.")
    ] = None,
    rotation: Annotated[
        str,
        Option(
            metavar="auto|off|SEED", help="Rotate the decoder. auto does if it is quantized with --calib."
        ),
    ] = "auto",
    frames: shared.Frames = None,
    hands: Annotated[
        str | None,
        Option(
            metavar=shared.ESTIMATORS,
            help="The hand estimator. Default: mediapipe, if the model takes hands.",
        ),
    ] = None,
    hand_models: shared.HandModels = None,
    context: Annotated[int | None, Option(help="The most tokens in a prompt and its answer.")] = None,
    one_cache: shared.PlanOneCache = False,
    provider: Annotated[
        Literal["cpu", "cuda"], Option(help="Where the full-precision model and the self-check run.")
    ] = "cpu",
    tolerance: Annotated[
        float | None,
        Option(metavar="POINTS", help="For auto: the drop in accuracy that may pass. Default: 2."),
    ] = None,
    minutes: Annotated[float | None, Option(help="For auto: when to stop. Default: 120.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="OUT.html", help="For auto: its plot. Default: BUNDLE.search.html.")
    ] = None,
    force: Annotated[bool, Option("--force", help="For auto: replace a plot that it didn't write.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Convert a checkpoint and its adapter to a bundle, and check it against full precision."""
    common: dict[str, Any] = {"adapter": adapter, "backend": backend, "device": device, "frames": frames}
    common |= {"hands": hands, "hand_models": hand_models, "context": context, "one_cache": one_cache}
    limits: dict[str, Any] = {
        "tolerance": tolerance,
        "minutes": minutes,
        "plot": plot,
        "force": force or None,
    }
    limits = {name: value for name, value in limits.items() if value is not None}
    examples = _calibration_input(calib, videos, field, answers, skip_bad_rows)
    if precision == "auto":
        if examples is None or recipe is not None:
            raise InputError(
                "--precision auto finds its own recipe. Give it --calib QUESTIONS, and no --recipe."
            )
        if provider != "cpu":
            raise InputError("--precision auto chooses where each candidate runs. Leave out --provider.")
        if rotation != "auto":
            raise InputError("--precision auto rotates each quantized candidate. Leave out --rotation.")
        from deixis.parity.search import search

        with progress() as report:
            found = search(model, output, examples, **common, **limits, progress=report)
        show_search(found, as_json)
        return
    if limits:
        raise InputError(f"--{next(iter(limits))} is for --precision auto. Leave it out.")
    from deixis.export import pipeline

    common["rotation"] = int(rotation) if rotation.isdecimal() else rotation
    with progress() as report:
        exported = pipeline.export(
            model,
            output,
            precision=precision,
            recipe=recipe,
            calib=examples,
            provider=provider,
            **common,
            progress=report,
        )
    for note in exported.notes:
        tell(f"Note: {note}")
    if as_json:
        manifest = exported.bundle.manifest
        say_json(
            {
                "bundle": str(output),
                "backend": manifest.backend,
                "device": manifest.device,
                "engines": list(manifest.engines),
                "precision": manifest.precision,
                "bytes": exported.bundle.bytes,
                "bits_per_weight": exported.bits_per_weight,
                "verification": asdict(exported.verification),
                "notes": exported.notes,
            }
        )
        return
    show_export(exported)
    if exported.remaining_steps:
        say("\n".join(exported.remaining_steps))
        say_next("verify", output)
    else:
        say_next("ask", output, "VIDEO", "What is this?")


def _calibration_input(
    calib: Path | None, videos: Path | None, field: list[str] | None, answers: reading.Answers, skip: bool
) -> "Path | QuestionSet | None":
    from deixis.calib.datasets.calibration_set import has_questions

    if calib is not None and has_questions(calib):
        return reading.read_and_show(calib, False, videos, field, answers, skip)
    if videos or field or answers or skip:
        raise InputError("--videos, --field, --answers and --skip-bad-rows need a question file as --calib.")
    return calib


def show_export(exported: "Exported") -> None:
    bundle, manifest = exported.bundle, exported.bundle.manifest
    bits = ", ".join(f"{part} {each:.1f}" for part, each in exported.bits_per_weight.items())
    say(f"Wrote {bundle.folder}: {manifest.backend}, {manifest.precision}, {bundle.bytes / 1e6:,.0f} MB.")
    say(f"Bits a weight: {bits}.")
    if seen := manifest.calibration:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in seen.positions.items())
        say(f"Calibrated on {len(seen.videos)} videos: {kinds} positions, in prompts up to {seen.longest:,}.")
    if manifest.rotation:
        say(f"The decoder is rotated, with the seed {manifest.rotation.seed}.")
    order = "before" if manifest.prompt.question_first else "after"
    sampling, hands = manifest.sampling, manifest.hands
    say(f"Input: {sampling.frames} frames (spacing: {sampling.spacing}), with the question {order} them.")
    label = json.dumps(manifest.prompt.frame_open, ensure_ascii=False)
    height, width, _ = manifest.pixels.shape
    unit = "frame" if manifest.pixels.group == 1 else "pair of frames"
    say(f"Each {unit}: {label}, then {manifest.shape.tokens_per_frame} tokens from {width}×{height} pixels.")
    if hands.adapter:
        say(f"Hands: {hands.convention} joints, τ = {hands.tau:g}, estimator: {hands.estimator or 'none'}.")
    say(manifest.settings_origin)
    show_verification(exported.verification)
