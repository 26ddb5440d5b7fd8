"""Whether a model fits a device, and how fast it should be there, from its config alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from deixis.calib.recipe import NEEDS_CALIBRATION, RECIPES, Recipe
from deixis.devices.memory import SECOND_CACHE, Estimate, estimate
from deixis.devices.profile import GB, Device, read_device
from deixis.devices.speed import Speed, estimate_speed
from deixis.errors import InputError
from deixis.export.backends.backend import ExportBackend
from deixis.export.backends.registry import backends_on, find_backend
from deixis.export.cpu_rates import with_measured_rates
from deixis.export.hands.registry import DEFAULT_ESTIMATOR, find_estimator
from deixis.export.workload import Deployment, context_for
from deixis.models.checkpoint.hint import read_hint
from deixis.models.families.architecture import Network
from deixis.models.families.registry import family_of, open_checkpoint
from deixis.models.source import adapter_folder
from deixis.runtime.bundle.manifest import Backend

_NOTABLY_FASTER = 1.25
BEST_CALIBRATED = (*NEEDS_CALIBRATION, "int4")
"""The precisions that a plan recommends only with --calib."""


@dataclass(frozen=True)
class Option:
    """One cell of the table of backends and precisions."""

    backend: Backend
    precision: str
    fits: bool
    memory_gb: float
    """To run it, or to build its engines if that takes more."""
    estimate: Speed | None


@dataclass(frozen=True)
class Plan:
    """`memory_gb` is the sum of `parts_gb`, and `build_gb` the peak while the device builds its engines."""

    device: str
    backend: Backend
    precision: str
    frames: int
    context: int
    fits: bool
    device_gb: float
    memory_gb: float
    parts_gb: dict[str, float]
    build_gb: float | None
    export_gb: float
    fitting: list[str]
    """The precisions that fit with these frames."""
    advice: str | None
    estimate: Speed | None
    """None if the device's profile has no rates."""
    options: list[Option]
    reason: str | None = None
    """Why it is recommended, if no backend was named."""


@dataclass(frozen=True)
class Needs:
    """What a plan is for, beside the model and the device. None is the model's own."""

    frames: int | None = None
    context: int | None = None
    calibration: Literal["none", "given", "where recommended"] = "none"
    one_cache: bool = False
    hands: str = DEFAULT_ESTIMATOR


def plan(
    model: str | Path,
    device: str | Path,
    *,
    adapter: str | Path | None = None,
    backend: Backend | None = None,
    precision: str | None = None,
    frames: int | None = None,
    one_cache: bool = False,
    hands: str = DEFAULT_ESTIMATOR,
) -> Plan:
    """Reads no weights. With no `backend` it tries each, and with no `precision` it takes the best that fits.

    It counts a live session's second KV cache, unless `one_cache`.
    """
    profile = read_device(device)
    if profile == read_device("cpu"):
        profile = with_measured_rates(profile)
    targets = [find_backend(backend, profile)] if backend else backends_on(profile)
    recipes = [(each, None) for each in targets] if precision is None else _recipes(targets, precision)
    network, needs = (
        read_network(model, adapter),
        Needs(frames, None, "none" if precision else "where recommended", one_cache, hands),
    )
    plans = [plan_for(network, target, recipe, needs) for target, recipe in recipes]
    chosen = next((each for each in plans if each.fits), plans[0])
    options = [option for each in plans for option in each.options]
    reason = None if backend or not chosen.fits else _reason(chosen, plans[0], options, precision is None)
    return replace(chosen, options=options, reason=reason)


def read_network(model: str | Path, adapter: str | Path | None) -> Network:
    checkpoint = open_checkpoint(model, folder := adapter_folder(adapter))
    hint = read_hint(folder, checkpoint.folder)
    with family_of(checkpoint, hint) as family:
        return family.network(checkpoint, hint)


def plan_for(network: Network, target: ExportBackend, recipe: Recipe | None, needs: Needs) -> Plan:
    frames, device = network.sampling.with_frames(needs.frames).frames, target.device or read_device("cpu")
    if network.vision.pictures(frames) * network.vision.tokens >= (
        most := needs.context or network.decoder.context
    ):
        raise InputError(f"{frames} frames don't fit a context of {most:,} tokens. Use fewer --frames.")
    context = needs.context or context_for(network, frames)
    hands = 0 if needs.hands == "none" else find_estimator(needs.hands).memory(target.on_gpu)

    @cache
    def deployment(precision: str) -> Deployment:
        recommended = needs.calibration == "where recommended" and precision in BEST_CALIBRATED
        calibrated = needs.calibration == "given" or recommended
        named = recipe if recipe and recipe.name == precision else target.recipe(precision, calibrated)
        return Deployment(network, target, named)

    def memory(precision: str, frames: int) -> Estimate:
        tokens = needs.context or context_for(network, frames)
        return estimate(deployment(precision).workload(frames, tokens, needs.one_cache, hands), device)

    def option(precision: str) -> Option:
        needed = memory(precision, frames)
        speed = estimate_speed(deployment(precision).shapes(context), device, frames)
        return Option(target.name, precision, needed.fits(device), needed.peak, speed)

    options = [option(each) for each in RECIPES if each in target.precisions]
    fitting = [each.precision for each in options if each.fits]
    order = sorted(target.defaults, key=lambda each: needs.calibration == "none" and each in BEST_CALIBRATED)
    best: str = next((each for each in order if each in fitting), order[-1])
    precision = recipe.name if recipe else best
    found = memory(precision, frames)
    return Plan(
        device=device.name,
        backend=target.name,
        precision=precision,
        frames=frames,
        context=context,
        fits=found.fits(device),
        device_gb=device.memory_gb,
        memory_gb=found.total,
        parts_gb=found.parts,
        build_gb=found.build,
        export_gb=found.export,
        fitting=fitting,
        advice=None if found.fits(device) else _advice(memory, target, device, precision, frames),
        estimate=option(precision).estimate,
        options=options,
    )


def require_room(planned: Plan) -> None:
    """On the device, and on this machine for the export itself."""
    if planned.advice is not None:
        raise InputError(planned.advice)
    if planned.export_gb > (here := (psutil.virtual_memory().total + psutil.swap_memory().total) / GB):
        raise InputError(
            f"The export needs about {planned.export_gb:.1f} GB, and this machine has {here:.1f} with its "
            "swap. Add swap, or export on a larger machine and copy the bundle."
        )


def _recipes(targets: list[ExportBackend], precision: str) -> list[tuple[ExportBackend, Recipe]]:
    """For the backends that have the precision. If none has, the first says why."""
    found = []
    for target in targets:
        with suppress(InputError):
            found.append((target, target.recipe(precision, False)))
    return found or [(targets[0], targets[0].recipe(precision, False))]


def _reason(chosen: Plan, first: Plan, options: list[Option], free_precision: bool) -> str:
    reason = f"{chosen.backend} is the usual backend for {chosen.device}"
    if chosen is not first:
        reason = f"{first.backend}, the usual backend for {chosen.device}, doesn't fit"
    reason += (
        f", and {chosen.precision} is the first of its default precisions that fits."
        if free_precision
        else "."
    )
    timed = [(each.estimate.cold_seconds, each) for each in options if each.fits and each.estimate]
    if chosen.estimate and timed:
        seconds, fastest = min(timed, key=lambda pair: pair[0])
        if (gain := chosen.estimate.cold_seconds / seconds) >= _NOTABLY_FASTER:
            reason += (
                f" A cold clip should be {gain:.1f} times as fast on {fastest.backend} at "
                f"{_flags(fastest.precision)}, if that passes parity on your questions."
            )
    return reason


def _advice(
    memory: Callable[[str, int], Estimate],
    target: ExportBackend,
    device: Device,
    precision: str,
    frames: int,
) -> str:
    found = memory(precision, frames)
    doing, need = ("Running", found.total)
    if found.total <= device.memory_gb:
        doing, need = "Building", found.build or 0
    problem = f"{doing} {precision} needs about {need:.2f} GB, and {device.name} has {device.memory_gb:.3g}."

    def most_frames(precision: str) -> int:
        return next((n for n in range(frames, 0, -1) if memory(precision, n).fits(device)), 0)

    mends = [_flags(each) for each in target.defaults if memory(each, frames).fits(device)][:1]
    if count := most_frames(precision):
        mends.append(f"--frames {count}")
    if replace(found, parts=found.parts | {SECOND_CACHE: 0}).fits(device):
        mends.append("--one-cache, which live sessions then need too")
    if not mends and (count := most_frames(target.defaults[-1])):
        mends.append(f"--frames {count} {_flags(target.defaults[-1])}")
    if not mends:
        return f"{problem} No precision fits, even with one frame. Use a smaller model or a larger device."
    return f"{problem} The nearest that fits: {', or '.join(mends)}."


def _flags(precision: str) -> str:
    return f"--precision {precision}" + " with --calib" * (precision in BEST_CALIBRATED)
