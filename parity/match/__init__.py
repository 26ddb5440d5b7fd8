"""Tie deixis's input to the code that trained a model, by comparing it with a sample that that code saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import get_args

from deixis.models.checkpoint.hint import HINT, Hint, read_hint_file
from deixis.models.checkpoint.tokenizer import read_tokenizer
from deixis.models.keypoint_adapter import UnknownNormError
from deixis.models.source import Source
from deixis.parity.match.findings import Changes, Finding, changed
from deixis.parity.match.hands import compare_hands
from deixis.parity.match.logits import compare_logits
from deixis.parity.match.pictures import compare_pictures
from deixis.parity.match.prompt import PromptMatch
from deixis.parity.match.sample import Sample, read_sample
from deixis.runtime.bundle.manifest import Stage
from deixis.runtime.hands.gate import Gate
from deixis.runtime.hands.keypoints import read_keypoints
from deixis.runtime.inputs.prompt import Question
from deixis.runtime.media.opening import notes_about, open_clip
from deixis.runtime.system.outputs import Output, claim
from deixis.runtime.types import Progress, quiet


@dataclass(frozen=True)
class Match:
    """`matches` is for the settings as given, and `mended` for those with the changes in `settings`."""

    matches: bool
    mended: bool
    findings: list[Finding]
    settings: Changes
    prompts: dict[str, str]
    """As text: the `sample`'s, and that of `deixis` before any change to the prompt's settings."""
    notes: list[str]


def match(
    model: str | Path,
    sample: str | Path,
    *,
    video: str | Path,
    question: str,
    options: Sequence[str] = (),
    keypoints: str | Path | None = None,
    adapter: str | Path | None = None,
    hint: str | Path | None = None,
    fps: float | None = None,
    write: str | Path | None = None,
    force: bool = False,
    progress: Progress = quiet,
) -> Match:
    """Compares stage by stage, each with the settings that the stages before it called for.

    `hint` is a file to take in place of the adapter folder's. `write` gets all the settings, old and new.
    """
    asked, saved, clip = Question(question, tuple(options)), read_sample(Path(sample)), open_clip(video, fps)
    file = None if keypoints is None else read_keypoints(keypoints, None)
    inputs = [sample, video, keypoints, *([] if Path(write or "").name == HINT else [model, adapter])]
    output = None if write is None else claim(write, "match --write", inputs, force)
    progress("Fetching and reading the checkpoint", 0, 1)
    source, guessed = _open(model, adapter, None if hint is None else read_hint_file(Path(hint)), saved)
    findings: list[Finding] = []

    def settings() -> Changes:
        return guessed | {key: value for each in findings for key, value in each.settings.items()}

    def current() -> Hint:
        return changed(source.hint, settings())

    progress("Comparing the frames", 0, 1)
    architecture, (height, width) = source.architecture, saved.pixels.shape[2:]
    resized: Changes = {}
    if architecture.vision.takes_any_size and architecture.pixels.shape[:2] != (height, width):
        architecture = source.describe(changed(source.hint, resized := {"resolution": (width, height)}))
    frames, pixels, sampled = compare_pictures(
        saved.pixels, clip, file, architecture.sampling, architecture.pixels
    )
    if resized and pixels.status in ("same", "mended"):
        message = f"The sample's frames are {width}×{height}. {pixels.message}"
        pixels = Finding("pixels", "mended", message, resized | pixels.settings)
    findings += [frames, pixels]

    progress("Comparing the prompts", 0, 1)
    ours = None if file is None else [each.hand for each in sampled.samples]
    passing = [source.mlp is not None and Gate(source.hint.tau).passes(each.hand) for each in sampled.samples]
    prompt = PromptMatch(
        saved, sampled, asked, passing, current(), source.describe, read_tokenizer(source.checkpoint)
    )
    findings.append(prompt.compare())
    hands, joints = compare_hands(saved, prompt.hands, ours, source, current())
    findings.append(hands)

    opened = cache(partial(Source, model, adapter))  # Opening one reads the whole LoRA.
    if saved.logits is None or any(each.status == "differs" for each in findings):
        why = "The sample has none." if saved.logits is None else "They need the same input."
        findings.append(Finding("logits", "unchecked", why))
    else:
        progress("Running the full-precision model", 0, 1)
        final = opened(current())
        findings.append(compare_logits(saved.logits, saved, final, sampled, asked, prompt.hands, joints))

    mended = all(each.status != "differs" for each in findings)
    if output is not None:
        _write(output, opened(current()), findings if mended else [], saved)
    notes = [*source.notes, *notes_about(clip), *(file.notes if file else ())]
    notes += _not_shown(asked, prompt.hands, source.mlp is not None)
    notes += [f"These arrays of the sample are not used: {', '.join(saved.unused)}."] * bool(saved.unused)
    notes += ["hint.json must set norm, since the keypoint adapter stores none."] * bool(guessed)
    return Match(mended and not settings(), mended, findings, settings(), prompt.texts, notes)


def _open(
    model: str | Path, adapter: str | Path | None, hint: Hint | None, sample: Sample
) -> tuple[Source, Changes]:
    """A sample's hand tokens can settle whether an adapter that stores no norm has one."""
    try:
        return Source(model, adapter, hint), {}
    except UnknownNormError as error:
        if sample.hand_tokens is None:
            raise
        return Source(model, adapter, changed(error.hint, guessed := {"norm": False})), guessed


def _not_shown(question: Question, hands: Sequence[bool], has_adapter: bool) -> list[str]:
    """What one sample can't tell, and another could."""
    lacking = ["options"] * (not question.options) + ["several frames"] * (len(hands) < 2)
    lacking += ["a hand"] * (has_adapter and not any(hands)) + ["a frame without a hand"] * all(hands)
    note = f"Only a sample with {' and '.join(lacking)} would show how the prompt is written for that."
    return [note] * bool(lacking)


def _write(output: Output, source: Source, findings: Sequence[Finding], sample: Sample) -> None:
    """The record of what matched is tied to the settings, so an edit of those voids it."""
    checked = [each.stage for each in findings if each.status != "unchecked"]
    stages = [
        s for s in get_args(Stage) if s in checked and (s != "hand tokens" or sample.hand_tokens is not None)
    ]
    settings = source.hint.model_dump(exclude_unset=True, exclude={"matched"})
    settings |= {"matched": {"stages": stages, "settings": source.settings_digest}} if stages else {}
    with output.writing() as path:
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
