"""`deixis plan`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from deixis.cli import options as shared
from deixis.cli.console import say, say_json, say_next, say_table
from deixis.errors import CheckError

if TYPE_CHECKING:
    from deixis.export import planning

_FIGURES = {
    "cold_seconds": ("a cold clip", "s"),
    "question_seconds": ("a question on a full window", "s"),
    "frames_per_second": ("a live stream", "frames/s"),
    "tokens_per_second": ("writing the answer", "tokens/s"),
}


def plan(
    model: shared.Model,
    device: Annotated[str, Option(metavar="NAME", help=shared.DEVICE_HELP)],
    adapter: shared.Adapter = None,
    backend: Annotated[shared.BackendName | None, Option(help="Default: try each.")] = None,
    precision: shared.Precision = None,
    frames: shared.Frames = None,
    hands: Annotated[str, Option(metavar=shared.ESTIMATORS, help="The estimator to count.")] = "mediapipe",
    one_cache: shared.PlanOneCache = False,
    as_json: shared.Json = False,
) -> None:
    """Estimate, from a model's config alone, whether it fits a device and how fast it will be."""
    from deixis.export import planning

    found = planning.plan(
        model,
        device,
        adapter=adapter,
        backend=backend,
        precision=precision,
        frames=frames,
        one_cache=one_cache,
        hands=hands,
    )
    if as_json:
        say_json(asdict(found))
    else:
        if backend is None:
            _show_options(found)
        if precision is None and found.precision == "int4":
            say("int4 is planned with --calib. Without that it is larger, as --precision int4 shows.")
        _show_memory(found)
        _show_speed(found)
    if found.advice is not None:
        raise CheckError(found.advice)
    if not as_json:
        given = [*(("--adapter", adapter) if adapter else ()), *(("--frames", frames) if frames else ())]
        given += ["--hands", hands] * (hands != "mediapipe") + ["--hand-models", "DIR"] * (hands == "wilor")
        chosen = ["--backend", found.backend, "--device", device, "--precision", found.precision]
        calibrated = found.precision in planning.BEST_CALIBRATED and precision != "int4"
        chosen += ["--calib", "VIDEOS"] * calibrated
        say_next("export", model, *given, *chosen, *["--one-cache"] * one_cache, "-o", "bundle")


def _show_options(found: "planning.Plan") -> None:
    def cell(option: "planning.Option") -> str:
        seconds = f", {option.estimate.cold_seconds:.3g} s" if option.estimate else ""
        return f"{option.memory_gb:.1f} GB" + (seconds if option.fits else ", too large")

    cells = {(each.precision, each.backend): cell(each) for each in found.options}
    precisions, backends = (dict.fromkeys(names) for names in zip(*cells, strict=True))
    timed = " and the time of a cold clip" * bool(found.estimate)
    say(f"Estimated memory{timed}, with {found.frames} frames on {found.device}:")
    say_table([("", *backends), *((p, *(cells.get((p, b), "-") for b in backends)) for p in precisions)])
    say(
        f"\nRecommended: {found.backend}, {found.precision}, because {found.reason}\n" if found.reason else ""
    )


def _show_memory(found: "planning.Plan") -> None:
    say(f"{found.backend}, {found.precision}, {found.frames} frames on {found.device}. Estimated GB:")
    rows = [*found.parts_gb.items(), (f"in all, of {found.device_gb:.3g}", found.memory_gb)]
    if found.build_gb is not None:
        rows.append(("peak while the device builds its engines", found.build_gb))
    rows.append(("peak on the machine that exports", found.export_gb))
    say_table([(name, f"{size:6.2f}") for name, size in rows])
    say(f"Fits with {found.frames} frames: {', '.join(found.fitting) or 'nothing'}.")


def _show_speed(found: "planning.Plan") -> None:
    if (speed := found.estimate) is None:
        return say("\nThere is no estimate of speed, since the profile has no bandwidth_gbs and tops.")
    say("\nEstimated speed, without reading the video and finding hands. `deixis bench` measures it.")
    rows = [("", "estimate", "range", "limited by")]
    for name, (label, unit) in _FIGURES.items():
        low, high = speed.ranges[name]
        rows.append(
            (label, f"{getattr(speed, name):.3g} {unit}", f"{low:.3g} to {high:.3g}", speed.limits[name])
        )
    say_table(rows)
