"""The built-in probes, and the full-precision model's answers to them."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from deixis.calib.stats.attention import recording_attention, wide_blocks
from deixis.calib.stats.ranges import Range, range_arrays, ranges_from, recording
from deixis.calib.stats.store import Arrays, keep, place, recall
from deixis.calib.synth.gestures import point_at
from deixis.calib.synth.scenes import HEIGHT, WIDTH, random_scene
from deixis.errors import InputError
from deixis.models.reference.model import Reference, free_room
from deixis.models.rotation import rotated
from deixis.models.source import Source
from deixis.runtime.backends.wide_rows import WideTable
from deixis.runtime.bundle.golden import Golden, Probe, encoder_inputs, golden_from
from deixis.runtime.bundle.rotation import Rotation
from deixis.runtime.inputs.positions import positions_of
from deixis.runtime.inputs.prompt import Prompter, embed
from deixis.runtime.types import Floats, Progress

_PICTURES = 3


@dataclass(frozen=True)
class Script:
    """A probe before the model is known. `reply` is fed back a token at a time."""

    question: str
    options: tuple[str, ...]
    pictures: tuple[int, ...]
    reply: str = ""


@dataclass(frozen=True)
class ProbeSet:
    seed: int
    scripts: tuple[Script, ...]


# The export measures ranges on one set and checks itself on the other, which it has not seen.
RANGES = ProbeSet(
    1,
    (
        Script("Which object am I pointing at?", ("a ball", "a box", "a sign"), (0, 1, 2, 0)),
        Script("What happens here?", (), (2,), " A person holds up 2 cups, then puts them on the table."),
    ),
)
CHECKS = ProbeSet(
    2,
    (
        Script("What colour is this?", ("red", "green", "blue", "yellow"), (0,)),
        Script("Is there any text?", ("yes", "no"), (1,)),
        Script("What is this?", ("a circle", "a square", "a triangle", "a dog", "a mug"), (2, 0, 1, 2)),
        Script("Describe the picture.", (), (2,), " The image shows a group of"),
    ),
)


@dataclass(frozen=True)
class Probed:
    ranges: dict[str, Range]
    wide_attention: frozenset[str]
    golden: Golden


def probe(
    source: Source,
    weights: str,
    rotation: Rotation | None,
    context: int,
    room: float,
    device: str,
    progress: Progress,
) -> Probed:
    """Cached by `weights`, the hash of the source. The model is let go before this returns.

    The ranges are the rotated model's. The golden data is the plain one's, so it checks the rotation too.
    On a CPU it holds `room` bytes of weights. On a GPU it holds what fits.
    """
    architecture, prompter = source.architecture, source.prompter()
    rules = [each.model_dump(mode="json") for each in (architecture.prompt, architecture.pixels)]

    def cached(model: Source, make: Callable[[Source, Reference], Arrays], *key: object) -> Arrays:
        path = place("probes", weights, room, device, rules, *key).with_suffix(".npz")
        if (arrays := recall(path)) is None:
            held = room if device == "cpu" else free_room(torch.device(device))
            arrays = make(model, Reference(model, held, device))
            gc.collect()  # PEFT's layers and their hooks hold the model in cycles.
            torch.cuda.empty_cache()
            with suppress(InputError):
                keep(path, arrays)
        return arrays

    def measure(model: Source, reference: Reference) -> Arrays:
        with (
            recording(reference, [*architecture.linears, *architecture.norms]) as ranges,
            recording_attention(reference, model) as errors,
        ):
            _run(RANGES, model, reference, prompter, progress)
        for name in architecture.linears:  # The graphs fold a layer's scale into it.
            scale = max(float(np.abs(model.layer_scale(name)).max()), 1)
            ranges[name] = replace(ranges[name], output=scale * ranges[name].output)
        return range_arrays(ranges) | errors

    def answer(model: Source, reference: Reference) -> Arrays:
        return _run(CHECKS, model, reference, prompter, progress).arrays()

    arrays = cached(rotated(source, rotation), measure, repr(RANGES), repr(rotation))
    golden = golden_from(cached(source, answer, repr(CHECKS))).within(prompter, context)
    if rotation is not None:
        golden = replace(golden, visual=rotation.apply(golden.visual), hands=rotation.apply(golden.hands))
    if not golden.probes:
        raise InputError(
            f"A context of {context} tokens can't hold one frame with a question. Raise --context."
        )
    return Probed(ranges_from(arrays), wide_blocks(arrays, context), golden)


def _run(
    probe_set: ProbeSet, source: Source, reference: Reference, prompter: Prompter, progress: Progress
) -> Golden:
    rng = np.random.default_rng(probe_set.seed)
    pictures = np.stack([random_scene(rng) for _ in range(_PICTURES)])
    aims = rng.uniform(0, (WIDTH, HEIGHT / 3), (_PICTURES, 2)).astype(np.float32)
    convention = "local" if source.hint.joints == "custom" else source.hint.joints
    joints = np.stack([point_at(rng, aim, 1, convention).joints for aim in aims])
    pixels, sees_hands = source.architecture.pixels, source.keypoint_adapter is not None
    stage, steps = "Running the full-precision model", _PICTURES + len(probe_set.scripts)

    tokens: list[Floats] = []
    for picture in encoder_inputs(pictures, pixels):
        progress(stage, len(tokens), steps)
        tokens.append(reference.encode_frame(pixels.normalise(picture)))
    shape = source.architecture.shape()
    visual, table = np.stack(tokens), WideTable(reference.embeddings(), shape.row_width())
    hands = reference.encode_hand(joints) if sees_hands else np.zeros((0, table.shape[1]), np.float32)

    probes: list[Probe] = []
    logits = []
    for script in probe_set.scripts:
        progress(stage, _PICTURES + len(probes), steps)
        probe = Probe(
            question=script.question,
            options=script.options,
            pictures=script.pictures,
            hands=tuple(n if sees_hands and n != 1 else None for n in script.pictures),
            continuation=tuple(prompter.encode(script.reply)),
        )
        ids = np.array([*probe.ids(prompter), *probe.continuation])
        rows = embed(ids, table, *probe.tokens(list(visual), list(hands)))
        positions = positions_of(ids, shape.position_grid)
        logits.append(reference.logits(rows, 1 + len(probe.continuation), positions=positions))
        probes.append(probe)
    return Golden(probes, pictures, joints, visual, hands, np.concatenate(logits))
