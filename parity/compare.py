"""Judge and time several bundles of one model, against one reference."""

import gc
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from deixis.calib.datasets.items import QuestionSet, video_digest
from deixis.calib.datasets.questions import as_question_set
from deixis.errors import CheckError, InputError
from deixis.parity.gate import check_settings, estimator_for, parity
from deixis.parity.report import provenance
from deixis.parity.report.compare_page import write_comparison
from deixis.parity.verdict.ranking import Ranking, Row, rank
from deixis.runtime.backends.backend import Provider
from deixis.runtime.bundle.files import Bundle
from deixis.runtime.bundle.manifest import read_manifest
from deixis.runtime.hands.gate import Drop
from deixis.runtime.media.opening import open_clip
from deixis.runtime.model import load
from deixis.runtime.system.atomic import replacing
from deixis.runtime.system.cache import weights_digest, writable_cache
from deixis.runtime.system.hashing import digest
from deixis.runtime.system.outputs import claim
from deixis.runtime.types import Progress, quiet

_STREAM_SECONDS = 0.1
"""`bench` also plays a stream, of which a comparison shows nothing."""


def compare(
    questions: str | Path | QuestionSet,
    bundles: Sequence[str | Path],
    *,
    reference: str | Path | None = None,
    model: str | Path | None = None,
    adapter: str | Path | None = None,
    tolerance: float = 2.0,
    frames: int | None = None,
    tau: float | None = None,
    drop: Drop = "hand",
    official: bool = False,
    video: str | Path | None = None,
    provider: Provider = "auto",
    report: str | Path | None = None,
    force: bool = False,
    progress: Progress = quiet,
) -> Ranking:
    """Runs `parity` and `bench` on each. `video` is the clip that is timed, and by default a drawn one.

    A run that was killed goes on with the bundle that it had reached.
    """
    check_settings(tolerance, tau, drop)
    asked, named = as_question_set(questions, official), _named(bundles)
    count = _common_frames(list(named.values()), frames)
    if len({estimator_for(bundle.manifest, asked) for bundle in named.values()}) > 1:
        raise InputError(
            "The bundles have different hand estimators, and some questions have no keypoints, so there is "
            "no common reference. Give each question its keypoints."
        )
    if video is not None and (held := open_clip(video).expected_frames) < count:
        raise InputError(f"{video} has {held} frames, and the model takes {count}. Use a longer --video.")
    inputs = [*asked.files, *bundles, model, adapter, reference, video]
    page = None if report is None else claim(report, "compare --report", inputs, force)
    settings: dict[str, Any] = {"tolerance": tolerance, "frames": count, "tau": tau, "drop": drop}
    clip = None if video is None else video_digest(Path(video))  # Any reference must be of the same scope.
    key = digest(asked.digest, asked.official, settings, provider, clip)
    saved = writable_cache() / "comparisons" / key[:24]
    judge = partial(parity, questions=asked, reference=reference, model=model, adapter=adapter, **settings)

    rows = []
    for name, bundle in named.items():
        path = saved / f"{digest(name, bundle.digest)[:24]}.json"
        if not path.exists():
            show = partial(_show, progress, name)
            judged = _judged(bundle, judge, provider, show)
            show("Timing", 0, 1)
            row = Row(name=name, **judged, **_timed(bundle, video, count, provider))
            with replacing(path) as unfinished:
                unfinished.write_text(json.dumps(asdict(row)), encoding="utf-8")
        rows.append(Row(**json.loads(path.read_bytes())))
    result = rank(rows, tolerance)
    if page is not None:
        manifest = next(iter(named.values())).manifest
        shown = settings | {"tau": manifest.hands.tau if tau is None else tau}
        options = [word for name, value in shown.items() for word in (f"--{name}", value)]
        options += [*("--official",) * asked.official, *(("--video", Path(video).name) if video else ())]
        compared = provenance.about_model(manifest) | provenance.about_questions(asked)
        compared["Frames"] = provenance.about_frames(count, shown["tau"])
        compared["Timing"] = f"On {Path(video).name}." if video else "On a drawn clip with no hand."
        command = provenance.command(
            "compare", provenance.name_of(asked.path), *named, *options, "--provider", provider
        )
        write_comparison(page, result, asked, compared, command)
    shutil.rmtree(saved, ignore_errors=True)
    return result


def _named(folders: Sequence[str | Path]) -> dict[str, Bundle]:
    """By their folders' names, with as many parents as it takes to tell them apart."""
    bundles = [Bundle(Path(folder), read_manifest(Path(folder))) for folder in folders]
    paths = [bundle.folder.resolve().parts for bundle in bundles]
    if not bundles or len(set(paths)) < len(paths):
        raise InputError("Name one or more bundles, each of them once.")
    if other := next((b for b in bundles if _weights(b) != _weights(bundles[0])), None):
        raise InputError(
            f"{other.folder} is from another checkpoint, adapter or hint.json than {bundles[0].folder}, "
            "so they have no common reference. Run `deixis parity` on each."
        )
    depth = next(n for n in range(1, max(map(len, paths)) + 1) if len({p[-n:] for p in paths}) == len(paths))
    return {"/".join(path[-depth:]): bundle for path, bundle in zip(paths, bundles, strict=True)}


def _weights(bundle: Bundle) -> str:
    return weights_digest(bundle.manifest.origins)


def _common_frames(bundles: Sequence[Bundle], frames: int | None) -> int:
    counts = sorted({bundle.manifest.sampling.with_frames(frames).frames for bundle in bundles})
    if len(counts) > 1:
        raise InputError(
            f"The bundles take {' and '.join(map(str, counts))} frames. Choose one number as --frames."
        )
    return counts[0]


def _show(progress: Progress, name: str, stage: str, done: int, total: int) -> None:
    progress(f"{name}: {stage}", done, total)


def _judged(bundle: Bundle, judge: Any, provider: Provider, progress: Progress) -> dict[str, Any]:
    """The model is let go on return, so that the timing has the device to itself."""
    loaded = load(bundle.folder, provider=provider, progress=progress)
    result, manifest = judge(loaded, progress=progress), bundle.manifest
    found = result.comparison
    return {
        "backend": manifest.backend,
        "precision": manifest.precision,
        "provider": result.provider,
        "bytes": bundle.bytes,
        "bits": manifest.bits_per_weight.get("decoder"),
        "accuracy": found.accuracy_bundle,
        "drop_bound": max(found.drop_bounds[1], found.deployed.drop_bounds[1] if found.deployed else -100),
        **{name: getattr(found, name) for name in ("accuracy_reference", "drop", "agreement", "kl_mean")},
        "verdict": found.verdict,
        "reasons": found.reasons,
        "notes": result.notes,
        "facts": provenance.about_bundle(bundle) | provenance.states(loaded),
    }


def _timed(bundle: Bundle, video: str | Path | None, frames: int, provider: Provider) -> dict[str, Any]:
    """In a process of its own, whose peak memory is this bundle's alone."""
    gc.collect()
    words = [
        bundle.folder.resolve(),
        "--frames",
        frames,
        "--seconds",
        _STREAM_SECONDS,
        "--provider",
        provider,
    ]
    words += ["--video", Path(video).resolve()] if video else []
    command = [sys.executable, "-m", "deixis", "bench", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if done.returncode:
        cause = (
            done.stderr.rpartition("Error: ")[2].strip()
            if "Error: " in done.stderr
            else f"status {done.returncode}"
        )
        raise (InputError if done.returncode == 2 else CheckError)(
            f"{bundle.folder} could not be timed: {cause}"
        )
    figures = json.loads(done.stdout)
    return {name: figures[name] for name in ("cold_seconds", "question_seconds", "peak_memory_gb")}
