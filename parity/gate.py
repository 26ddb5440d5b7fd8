"""The parity gate: does a bundle keep the full-precision model's answers?"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from deixis.calib.datasets.items import QuestionSet
from deixis.calib.datasets.questions import as_question_set
from deixis.errors import InputError
from deixis.parity.evaluation import answer_all, overlap_notes, require_finite
from deixis.parity.report.parity_page import Run, write_report
from deixis.parity.scoring.deployed_hands import require_both_hands
from deixis.parity.scoring.model_under_test import ModelUnderTest, bundle_under_test, checkpoint_under_test
from deixis.parity.scoring.reference_file import Header, ReferenceFile, Scope, read_reference
from deixis.parity.scoring.replies import Protocol
from deixis.parity.verdict.blame import Blame, find_blame, take_traces
from deixis.parity.verdict.comparison import Comparison, Pair, compare
from deixis.parity.verdict.hands import ESTIMATOR, HandChanges, hand_changes
from deixis.runtime.backends.backend import Provider
from deixis.runtime.backends.registry import RUNTIME_BACKENDS
from deixis.runtime.bundle.manifest import Manifest, Origin
from deixis.runtime.bundle.stored_verdict import StoredVerdict, store_verdict, verdict_record
from deixis.runtime.hands.gate import Drop, Gate
from deixis.runtime.inputs.gesture import Cue, check_cue
from deixis.runtime.model import Model, load
from deixis.runtime.system.atomic import require_writable
from deixis.runtime.system.cache import cache_folder, recall_sources, writable_cache
from deixis.runtime.system.hashing import digest
from deixis.runtime.system.outputs import claim
from deixis.runtime.types import Progress, quiet


@dataclass(frozen=True)
class Parity:
    comparison: Comparison
    provider: str
    reference_provider: str
    blame: Blame | None
    reference: Path
    notes: list[str]
    hands: HandChanges | None = None
    """With `deployed_hands`."""


def parity(
    bundle: str | Path | Model,
    questions: str | Path | QuestionSet,
    *,
    reference: str | Path | None = None,
    model: str | Path | None = None,
    adapter: str | Path | None = None,
    tolerance: float = 2.0,
    frames: int | None = None,
    tau: float | None = None,
    drop: Drop = "hand",
    official: bool = False,
    pointing: Cue | None = None,
    deployed_hands: bool = False,
    stream: bool = False,
    reuse: float = 0,
    provider: Provider = "auto",
    report: str | Path | None = None,
    force: bool = False,
    progress: Progress = quiet,
) -> Parity:
    """`reference` is read if it is there, and computed and saved if not. By default it lies in the cache.

    `model` and `adapter` say where the checkpoint is, if this machine didn't export the bundle.
    With `stream`, the bundle gets its frames through a live window.
    With `deployed_hands`, it gets its own estimator's hands, and the reference those of the keypoint files.
    """
    check_settings(tolerance, tau, drop)
    check_cue(pointing, has_hands=True)
    asked = as_question_set(questions, official)
    folder = bundle.bundle.folder if isinstance(bundle, Model) else bundle
    inputs = [*asked.files, folder, model, adapter, reference]
    page = None if report is None else claim(report, "parity --report", inputs, force)
    loaded = bundle
    if not isinstance(loaded, Model):
        loaded = load(loaded, provider=provider, reuse=reuse, progress=progress)
    protocol = Protocol(
        frames=loaded.sampling.with_frames(frames).frames, tau=tau, drop=drop, pointing=pointing
    )
    if deployed_hands:
        require_both_hands(loaded, asked, drop, pointing)
    ours = bundle_under_test(loaded, protocol, stream, deployed_hands)
    scope = Scope(
        weights=ours.weights,
        questions=asked.digest,
        protocol=protocol,
        estimator=estimator_for(loaded.manifest, asked),
    )
    path = Path(reference or cache_folder() / "references" / f"{digest(scope.model_dump())[:24]}.npz")
    if not path.exists():
        writable_cache()
        require_writable(path.parent)
        sources = _sources(loaded.manifest.origins, model, adapter)
        _compute_reference(*sources, loaded.manifest.origins["model"], ours, asked, scope, progress).save(
            path
        )
    saved = read_reference(path, scope)

    theirs = {reply.id: reply for reply in saved.header.replies}
    replies = answer_all(ours, asked, "Asking the bundle", progress, like=theirs)
    pairs = [
        Pair(item, theirs[item.id].reread(item, asked.official), reply)
        for item, reply in zip(asked.items, replies, strict=True)
    ]
    comparison, blame, notes = (
        compare(pairs, tolerance),
        None,
        [*asked.notes, *overlap_notes(loaded.manifest, asked)],
    )
    hands = hand_changes(pairs, ours.evaluator.gate, asked.official) if deployed_hands else None
    if comparison.verdict == "fail":
        progress("Finding the part to blame", 0, 1)
        blame = find_blame(
            ours.evaluator,
            asked,
            saved,
            loaded.manifest.rotation,
            comparison.prompts_differing > 0,
            {ESTIMATOR: hands.kl} if hands else {},
        )
    if stream and loaded.prompter.live() is not loaded.prompter:
        notes.append(
            "The live prompt leaves out the sentence about the whole clip, and the reference's has it."
        )
    notes += RUNTIME_BACKENDS[loaded.manifest.backend].caveats(loaded.runner)
    details = {**asdict(comparison), "blame": blame and blame.part, **scope.model_dump(exclude={"questions"})}
    details |= {"stream": stream, "reuse": loaded.reuse, "official": asked.official, "notes": notes}
    details |= {"deployed_hands": deployed_hands, "hands": hands and asdict(hands)}
    record = verdict_record(loaded.bundle, loaded.runner.provider, asked.digest, details)
    try:
        store_verdict(loaded.bundle, record)
    except OSError as error:
        notes.append(f"The verdict can't be stored with the bundle: {error.strerror}.")
    if page is not None:
        progress("Writing the report", 0, 1)
        options = StoredVerdict.model_validate(record).settings(loaded.manifest).split()
        run = Run(loaded, ours.evaluator, asked, [*options, "--provider", provider], saved.header.provider)
        write_report(page, run, pairs, comparison, blame, hands, notes)
    return Parity(comparison, loaded.runner.provider, saved.header.provider, blame, path, notes, hands)


def estimator_for(manifest: Manifest, questions: QuestionSet) -> str | None:
    """As a reference's scope names it. Older references name none, and all used the built-in one."""
    used = manifest.hands.estimator if any(item.keypoints is None for item in questions.items) else None
    return None if used == "mediapipe" else used


def check_settings(tolerance: float, tau: float | None = None, drop: Drop = "hand") -> None:
    Gate(tau or 0, drop)
    if not (math.isfinite(tolerance) and 0 < tolerance <= 100):
        raise InputError(f"--tolerance is in points, over 0 and up to 100, not {tolerance}.")


def _sources(
    origins: dict[str, Origin], model: str | Path | None, adapter: str | Path | None
) -> tuple[str | Path, str | Path | None]:
    """A bundle holds no paths, so they come from the caller, from this machine's exports, or from the hub."""
    known_model, known_adapter = recall_sources(origins)
    model = model or known_model or (origins["model"].revision and origins["model"].name)
    adapter = adapter or known_adapter
    if adapter is None and "adapter" in origins and origins["adapter"].name == "demo":
        adapter = "demo"
    if not model or (adapter is None and "adapter" in origins):
        raise InputError(
            "There is no reference for these questions yet, and this machine doesn't know where the bundle's "
            "checkpoint is. Pass --model and --adapter, or a --reference file made where they are."
        )
    return model, adapter


def _compute_reference(
    model: str | Path,
    adapter: str | Path | None,
    origin: Origin,
    ours: ModelUnderTest,
    questions: QuestionSet,
    scope: Scope,
    progress: Progress,
) -> ReferenceFile:
    progress("Loading the full-precision model", 0, 1)
    theirs = checkpoint_under_test(
        model,
        adapter,
        scope.protocol,
        estimator=ours.evaluator.estimator,
        weights=scope.weights,
        revision=origin.revision if model == origin.name else None,
    )
    replies = answer_all(theirs, questions, "Asking the full-precision model", progress)
    require_finite(replies)
    traces, arrays = take_traces(theirs.evaluator, questions, {reply.id: reply for reply in replies})
    provider = theirs.evaluator.answerer.runner.provider
    return ReferenceFile(Header(scope=scope, provider=provider, replies=replies, traces=traces), arrays)
