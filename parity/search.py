"""`--precision auto`: the smallest recipe that fits the device and passes the gate on held-out videos."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from deixis.calib.datasets.calibration_set import has_questions, split
from deixis.calib.datasets.items import QuestionSet
from deixis.calib.datasets.questions import as_question_set
from deixis.calib.recipe import RECIPES, Recipe, ranked_recipe
from deixis.calib.stats.store import place
from deixis.errors import InputError, MismatchError
from deixis.export.backends.backend import ExportBackend
from deixis.export.backends.registry import find_backend
from deixis.export.hands.registry import DEFAULT_ESTIMATOR
from deixis.export.pipeline import Exported, export
from deixis.export.planning import Needs, plan_for, read_network, require_room
from deixis.export.staging import check_replaceable, staging
from deixis.models.source import Source
from deixis.parity.gate import check_settings, parity
from deixis.parity.report.search_page import write_plot
from deixis.parity.trials import SavedEncodings, Trial, token_rates, vision_digest
from deixis.parity.verdict.interval import estimate_drop
from deixis.runtime.backends.backend import Provider
from deixis.runtime.backends.registry import RUNTIME_BACKENDS
from deixis.runtime.bundle.files import Bundle, open_bundle
from deixis.runtime.bundle.manifest import Backend, read_manifest
from deixis.runtime.model import load
from deixis.runtime.system.atomic import replacing
from deixis.runtime.system.cache import weights_digest, writable_cache
from deixis.runtime.system.outputs import claim
from deixis.runtime.types import Progress, quiet

BUDGET_MINUTES = 120
MARGIN = 0.9
"""Of the tolerance. The smallest that passes does so narrowly, and would often not on other videos."""
_DECODER_BITS = (4, 4.75, 5, 5.5, 6, 7)
"""The first is under what int4 stores, so no layer is raised."""


@dataclass(frozen=True)
class Search:
    """`chosen` is the trial that `bundle` holds. With no bundle it is the nearest, if any was judged."""

    bundle: Bundle | None
    chosen: Trial | None
    trials: list[Trial]
    finished: bool
    """False if the time ran out. The same call then goes on from here."""
    calibration_videos: int
    held_out_videos: int
    plot: Path | None


class _OutOfTime(Exception):
    pass


def search(
    model: str | Path,
    output: str | Path,
    calib: str | Path | QuestionSet,
    *,
    adapter: str | Path | None = None,
    backend: Backend | None = None,
    device: str | Path | None = None,
    frames: int | None = None,
    hands: str | None = None,
    hand_models: str | Path | None = None,
    context: int | None = None,
    one_cache: bool = False,
    tolerance: float = 2.0,
    minutes: float = BUDGET_MINUTES,
    plot: str | Path | None = None,
    force: bool = False,
    progress: Progress = quiet,
) -> Search:
    """It halves the list of candidates, which are ordered by size. `output` is written only if one passes."""
    check_settings(tolerance)
    if not minutes > 0:
        raise InputError(f"--minutes must be over 0, not {minutes}.")
    if not isinstance(calib, QuestionSet) and not has_questions(Path(calib)):
        raise InputError(f"auto judges answers, so --calib must be a question file, and {calib} is not one.")
    deadline, output = time.monotonic() + 60 * minutes, Path(output)
    check_replaceable(output.resolve())
    plot = Path(plot or f"{output.resolve()}.search.html")
    questions = as_question_set(calib)
    page = claim(plot, "export --plot", [*questions.files, model, adapter, device, output], force)
    target, (calibration_set, held) = find_backend(backend, device), split(questions)
    _require_enough(held, tolerance)
    candidates = _candidates(target)
    if target.device is not None:
        needs = Needs(frames, context, one_cache=one_cache, hands=hands or DEFAULT_ESTIMATOR)
        plan = partial(plan_for, read_network(model, adapter), target, needs=needs)
        require_room(plan(recipe=next(iter(candidates.values()))))
        candidates = {name: recipe for name, recipe in candidates.items() if plan(recipe=recipe).fits}

    def timed(stage: str, done: int, total: int) -> None:
        progress(stage, done, total)
        if stage.startswith("Asking") and done and time.monotonic() > deadline:  # Each reply is saved.
            raise _OutOfTime

    provider = RUNTIME_BACKENDS[target.name].nearest_provider(target.device.sm if target.device else None)
    weights = weights_digest(Source(model, adapter).origins())
    settings = repr((target, provider, frames, hands, bool(hand_models), context, tolerance))
    writable_cache()
    folder = place("searches", weights, calibration_set.digest, held.digest, settings)
    make = partial(export, model, adapter=adapter, backend=target.name, device=device, calib=calibration_set)
    make = partial(make, frames=frames, hands=hands, hand_models=hand_models, context=context)
    make = partial(make, one_cache=one_cache, progress=timed)
    bench = _Bench(folder, make, held, MARGIN * tolerance, provider, deadline, timed)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=0):
            trials, finished = _bisect(list(candidates), lambda name: bench.trial(name, candidates[name]))
            passing = next((trial for trial in trials if trial.verdict == "pass"), None)
            if passing:
                if not (folder / passing.name).exists():  # It was deleted from the cache.
                    make(folder / passing.name, recipe=candidates[passing.name])
                with staging(output) as staged:
                    shutil.copytree(folder / passing.name, staged, dirs_exist_ok=True)
                    open_bundle(staged)
            bench.clear_all_but(passing, finished)
    except Timeout as error:
        raise InputError("The same search is running already. Wait for it.") from error
    judged = [trial for trial in trials if trial.kl_mean is not None]
    chosen = passing or min(judged, key=lambda t: (t.verdict == "fail", t.kl_mean), default=None)
    if judged:
        write_plot(page, output.resolve().name, trials, passing)
    bundle = Bundle(output, read_manifest(output)) if passing else None
    videos = len(calibration_set.videos), len(held.by_video)
    return Search(bundle, chosen, trials, finished, *videos, plot if judged else None)


def _candidates(target: ExportBackend) -> dict[str, Recipe]:
    recipes = {f"{bits:g} bits": ranked_recipe("auto", bits) for bits in _DECODER_BITS}
    recipes = {"int4": recipes.pop("4 bits"), **recipes, "int8": RECIPES["int8"]}
    recipes = {name: target.calibrated(each) for name, each in recipes.items()} | {"fp16": RECIPES["fp16"]}
    usable = {name: each for name, each in recipes.items() if each.precisions <= set(target.precisions)}
    return {name: replace(each, name="auto") for name, each in usable.items()}


def _require_enough(held: QuestionSet, tolerance: float) -> None:
    """Before hours are spent on a set on which even the same answers could not pass."""
    tasks, videos = [item.task for item in held.items], [item.video for item in held.items]
    if (times := estimate_drop([0] * len(tasks), tasks, videos).times_needed(MARGIN * tolerance)) > 1:
        raise InputError(
            f"{len(held.by_video)} videos are left after calibration, and no bundle can pass a tolerance of "
            f"{tolerance:g} on under {math.ceil(times * len(held.by_video))}. Add more, or raise --tolerance."
        )


def _bisect(names: Sequence[str], try_one: Callable[[str], Trial]) -> tuple[list[Trial], bool]:
    """The trials by size, and whether there was time for them all."""
    low, high, trials = 0, len(names), dict[int, Trial]()
    with suppress(_OutOfTime):
        while low < high:
            at = (low + high - 1) // 2
            trials[at] = trial = try_one(names[at])
            low, high = (low, at) if trial.verdict == "pass" else (at + 1, high)
    return [trials[at] for at in sorted(trials)], low >= high


@dataclass
class _Bench:
    """`folder` holds each trial's result, and the bundles that may yet be needed."""

    folder: Path
    make: Callable[..., Exported]
    held: QuestionSet
    tolerance: float
    provider: Provider
    deadline: float
    progress: Progress
    _worked: bool = False

    def trial(self, name: str, recipe: Recipe) -> Trial:
        saved, bundle = self.folder / f"{name}.json", self.folder / name
        with suppress(OSError, ValidationError):
            return Trial.model_validate_json(saved.read_bytes())
        if self._worked and time.monotonic() > self.deadline:
            raise _OutOfTime
        self._worked = True
        self.progress(f"Trying {name}", 0, 1)
        try:
            trial = self._judge(name, self.make(bundle, recipe=recipe))
        except MismatchError as error:  # Any other error is the machine's, and is no verdict on the recipe.
            trial = Trial(name=name, verdict="fail", reasons=[str(error).partition(" Nothing was")[0]])
        with replacing(saved) as partial_file:
            partial_file.write_text(trial.model_dump_json(), encoding="utf-8")
        if trial.verdict != "pass":
            shutil.rmtree(bundle, ignore_errors=True)
        return trial

    def clear_all_but(self, winner: Trial | None, finished: bool) -> None:
        for path in self.folder.iterdir():
            if finished and path.is_dir() and not (winner and path.name == winner.name):
                shutil.rmtree(path)

    def _judge(self, name: str, exported: Exported) -> Trial:
        model = load(exported.bundle.folder, provider=self.provider, progress=self.progress)
        model.kept = SavedEncodings(self.folder / vision_digest(model.manifest, model.runner.provider))
        found = parity(model, self.held, tolerance=self.tolerance, progress=self.progress)
        result, (prefill, decode) = found.comparison, token_rates(model.runner)
        return Trial(
            name=name,
            verdict=result.verdict,
            reasons=result.reasons,
            bytes=exported.bundle.bytes,
            decoder_bits=exported.bits_per_weight["decoder"],
            kl_mean=result.kl_mean if math.isfinite(result.kl_mean) else None,
            agreement=result.agreement,
            drop_bound=result.drop_bounds[1],
            prefill_rate=prefill,
            decode_rate=decode,
            provider=found.provider,
            notes=(*exported.notes, *found.notes),
        )
