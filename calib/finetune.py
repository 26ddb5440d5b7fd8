"""Train a keypoint adapter and a LoRA on a question set."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import set_seed

from deixis.calib.datasets.items import Item, QuestionSet
from deixis.calib.datasets.questions import as_question_set
from deixis.calib.datasets.viewing import Viewer
from deixis.errors import InputError
from deixis.models.checkpoint.hint import HINT, Hint, read_hint_file
from deixis.models.source import Source, adapter_folder
from deixis.models.training.loop import PACK, Training, fit
from deixis.models.training.trainable_model import Example, TrainableModel
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.prompt import Prompter, Question, Slot
from deixis.runtime.system.atomic import new_folder, require_new, require_writable
from deixis.runtime.system.hashing import digest, sha256
from deixis.runtime.types import Progress, quiet


@dataclass(frozen=True)
class Trained:
    adapter: Path
    questions: int
    training_accuracy: float
    """In percent, on the last steps' questions. `deixis eval` on other questions is the real measure."""
    notes: tuple[str, ...] = ()


def train(
    model: str | Path,
    questions: str | Path | QuestionSet,
    output: str | Path,
    settings: Training | None = None,
    *,
    hint: str | Path | None = None,
    start: str | Path | None = None,
    progress: Progress = quiet,
) -> Trained:
    """`output` must be new. Run again after a kill, it goes on from `.NAME.train` beside `output`.

    `start` is an adapter that this wrote earlier. Training begins with its weights and its hint.json.
    """
    settings, output, asked = settings or Training(), Path(output), as_question_set(questions)
    require_new(output)
    require_writable(output.resolve().parent, "Pass another folder as -o.")
    if bare := next((item for item in asked.items if item.keypoints is None), None):
        raise InputError(f"Question {bare.id} has no keypoints, which training needs. Run `deixis hands`.")
    if bare := next((item for item in asked.items if not item.answer), None):
        raise InputError(f"Question {bare.id} has no answer, which training needs.")
    earlier = adapter_folder(start)
    hint = hint or (earlier and earlier / HINT)
    given = (
        {} if hint is None else read_hint_file(Path(hint)).model_dump(exclude_unset=True, exclude={"matched"})
    )
    # accelerate keeps its first precision for the whole process, so `fit` turns on bf16 itself.
    accelerator = Accelerator(mixed_precision="no")
    progress = progress if accelerator.is_main_process else quiet
    progress("Fetching and reading the checkpoint", 0, 1)
    source = Source(model, hint=Hint.model_validate({"joints": "wrist", **given}))
    architecture, prompter = source.architecture, source.prompter()
    viewer = Viewer(architecture.sampling, architecture.pixels, source.hint.joints, lambda: None)
    size, gate = min(PACK, settings.batch), Gate(source.hint.tau)
    groups = [items[at : at + size] for items in asked.by_video for at in range(0, len(items), size)]
    packs = [partial(_examples, group, viewer, prompter, gate, settings.open_answers) for group in groups]

    work = output.resolve().with_name(f".{output.resolve().name}.train")
    weights = digest(source.origins()["model"].sha256, architecture.pixels.model_dump(), settings.bf16)
    begun = [sha256(file) for file in sorted(earlier.glob("*.safetensors"))] if earlier else []
    run = digest(
        weights,
        asked.digest,
        settings.model_dump(),
        source.hint.model_dump(),
        accelerator.num_processes,
        *begun,
    )
    set_seed(settings.seed)
    shape = settings.model_dump(include={"rank", "alpha", "hidden", "vision", "bf16"})
    trainable = TrainableModel(source, **shape, store=work / weights[:16])
    if earlier is not None:
        trainable.start_from(earlier)
    per_step = math.ceil(settings.batch * len(groups) / len(asked.items) - 0.01)
    accuracy = fit(trainable, accelerator, packs, per_step, settings, work / f"{run[:16]}.pt", progress)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        with new_folder(output) as folder:
            trainable.save(folder)
        shutil.rmtree(work, ignore_errors=True)
    return Trained(output, len(asked.items), accuracy, asked.notes)


def _examples(
    items: Sequence[Item], viewer: Viewer, prompter: Prompter, gate: Gate, open_answers: bool
) -> list[Example]:
    examples, stop = [], prompter.layout.stop_ids[0]
    sampled_clips = viewer.view(items[0].video, items)
    for item, sampled in zip(items, sampled_clips, strict=True):
        slots = [Slot(sample.time, gate.passes(sample.hand)) for sample in sampled.samples]
        pictures = viewer.pixels.grouped([sample.picture for sample in sampled.samples])
        joints = [
            sample.hand.joints for sample in sampled.samples if sample.hand and gate.passes(sample.hand)
        ]
        forms, words = [], item.answer
        if item.question.options:
            right = item.question.letters.index(item.answer)
            forms.append((item.question, [prompter.letter_ids(item.question)[right]]))
            words = item.question.options[right]
        if open_answers or not forms:
            space = " " * prompter.layout.answer_letter.startswith(" ")
            forms.append((Question(item.question.text), prompter.encode(space + words)))
        for question, answer in forms:
            ids = prompter.build(question, slots, sampled.duration)
            examples.append(Example(ids, pictures, joints, [*answer, stop], scored=question == item.question))
    return examples
