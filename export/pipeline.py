"""From a checkpoint and an adapter to a bundle that has checked itself."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from deixis.calib.datasets.calibration_set import CalibrationSet, read_calibration_set
from deixis.calib.datasets.items import QuestionSet
from deixis.calib.recipe import Recipe
from deixis.calib.recipe_file import read_recipe
from deixis.calib.stats.calibration import Calibration
from deixis.calib.stats.probes import probe
from deixis.devices.memory import EXPORT_ROOM
from deixis.errors import InputError
from deixis.export.backends.backend import ExportBackend
from deixis.export.backends.registry import find_backend
from deixis.export.hands.estimator import HandJob
from deixis.export.hands.registry import DEFAULT_ESTIMATOR, choose_estimator, named_estimator
from deixis.export.job import Job
from deixis.export.layer_plan import plan_layers
from deixis.export.planning import BEST_CALIBRATED, Needs, plan_for, read_network, require_room
from deixis.export.self_check import Checker
from deixis.export.staging import staging
from deixis.export.workload import context_for
from deixis.models.checkpoint.lora import SAVE_TABLES
from deixis.models.checkpoint.tokenizer import read_tokenizer
from deixis.models.rotation import rotated, why_not_rotated
from deixis.models.source import Source
from deixis.runtime.bundle.files import GOLDEN, TOKENIZER, Bundle
from deixis.runtime.bundle.manifest import (
    Backend,
    FileRecord,
    HandRule,
    Manifest,
    read_manifest,
    write_manifest,
)
from deixis.runtime.bundle.replay import Verification
from deixis.runtime.bundle.rotation import LARGEST_SEED, Rotation
from deixis.runtime.generate.answer import NO_ADAPTER
from deixis.runtime.hands.registry import estimator_in
from deixis.runtime.system.cache import remember_sources, weights_digest, writable_cache
from deixis.runtime.system.hashing import sha256
from deixis.runtime.types import Progress, quiet

MIN_CONTEXT = 512
_USUAL_CONTEXT = 32768
"""The most by default, unless the frames need more. A GPU and llama.cpp allocate all of a cache."""
_CLOSE_KL = 0.05


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    verification: Verification
    bits_per_weight: dict[str, float]
    notes: list[str]
    remaining_steps: list[str]
    """What the self-check has not shown of this bundle, and how to show it on the device."""


def export(
    model: str | Path,
    output: str | Path,
    *,
    adapter: str | Path | None = None,
    backend: Backend | None = None,
    device: str | Path | None = None,
    precision: str | None = None,
    recipe: str | Path | Recipe | None = None,
    calib: str | Path | QuestionSet | CalibrationSet | None = None,
    rotation: int | Literal["auto", "off"] = "auto",
    frames: int | None = None,
    hands: str | None = None,
    hand_models: str | Path | None = None,
    context: int | None = None,
    one_cache: bool = False,
    provider: Checker = "cpu",
    progress: Progress = quiet,
) -> Exported:
    """Raises `InputError` for bad input and `CheckError` for a broken result; `output` is then untouched.

    With a device, the plan comes first, and gives the default precision. With none, that is int8.
    `calib` is a question file or a folder of videos, and `recipe` a TOML file.
    `rotation` is a seed to rotate the decoder by. `auto` takes 0 if it is quantized with calibration.
    With `one_cache`, the plan leaves out a live session's second KV cache.
    `provider` is where the full-precision model and the self-check run.
    """
    target, calibrated = find_backend(backend, device), calib is not None
    recipe = _recipe(target, precision, recipe, calibrated)
    calibration_set = (
        calib if calib is None or isinstance(calib, CalibrationSet) else read_calibration_set(calib)
    )
    if one_cache and target.device is None:
        raise InputError(
            "--one-cache only changes the plan for a device. Name one with --device, or leave it out."
        )
    if rotation not in ("auto", "off") and not (isinstance(rotation, int) and 0 <= rotation <= LARGEST_SEED):
        raise InputError(f"--rotation is auto, off or a seed from 0 to {LARGEST_SEED}, and not {rotation!r}.")
    if calibrated:
        writable_cache()
    _require_libraries(target, provider)
    named = named_estimator(hands, hand_models)
    if target.device is not None:
        needs = Needs(
            frames, context, "given" if calibrated else "none", one_cache, hands or DEFAULT_ESTIMATOR
        )
        planned = plan_for(read_network(model, adapter), target, recipe, needs)
        require_room(planned)
        if (precision := planned.precision) in BEST_CALIBRATED and recipe is None and not calibrated:
            raise InputError(
                f"Only {' or '.join(each for each in target.defaults if each in planned.fitting)} fits "
                f"{planned.device}, and without calibration it changes many answers. Pass a folder of your "
                "videos or a question file as --calib. To go without, pass --precision int4."
            )
        if target.allocates_whole_cache:
            context = planned.context
    recipe = recipe or target.recipe(precision or "int8", calibrated)

    with staging(Path(output)) as folder:
        progress("Fetching and reading the checkpoint", 0, 1)
        source = Source(model, adapter)
        architecture, sees_hands = source.architecture, source.keypoint_adapter is not None
        if recipe.name == "custom":
            recipe.require_each_rule_used(architecture.linears)
        recipe.resolve(architecture.linears)
        sampling = architecture.sampling.with_frames(frames)
        context = _context(source, context, sampling.frames)
        estimator = choose_estimator(named, hands, sees_hands, source.hint.joints)
        origins = source.origins()
        if estimator:
            half = recipe.precisions != {"fp32"}
            origins["hands"] = estimator.write(HandJob(folder, target.hand_flavours, half, progress))

        _write_tokenizer(source, folder)
        gains = calibrated and recipe.quantizes_decoder(architecture.linears)
        turn, refusal = _rotation(source, rotation, gains)
        probed = probe(
            source, weights := weights_digest(origins), turn, context, EXPORT_ROOM, provider, progress
        )
        probed.golden.save(folder / GOLDEN)
        ranges, calibration = probed.ranges, None
        if calibration_set is not None:
            name = estimator.name if estimator and sees_hands else None
            tracker = cache(lambda: estimator_in(folder, name, source.hint.joints) if name else None)
            calibration = Calibration(
                source,
                weights,
                turn,
                calibration_set,
                sampling.frames,
                ranges,
                tracker,
                name,
                provider == "cuda",
                progress,
            )
            ranges = calibration.ranges
        plan = plan_layers(architecture, recipe, target.plan_layer(architecture), ranges, calibration)
        job = Job(
            rotated(source, turn), recipe, plan, ranges, calibration, probed.wide_attention, context, progress
        )
        written = target.write(folder, job)
        manifest = Manifest(
            backend=target.name,
            device=None if target.device is None else target.device.name,
            precision=recipe.name,
            family=architecture.family,
            origins=origins,
            recipe=written.recipe,
            shape=written.shape,
            prompt=architecture.prompt,
            pixels=architecture.pixels,
            sampling=sampling,
            hands=HandRule(
                adapter=sees_hands,
                estimator=estimator.name if estimator else None,
                convention=source.hint.joints,
                tau=source.hint.tau,
            ),
            limits=recipe.limits,
            table=written.table,
            engines={},
            files=_records(folder),
            choices=architecture.notes,
            calibration=calibration.record if calibration else None,
            decoder_parts=written.decoder_parts,
            wide_attention=written.wide_attention,
            rotation=turn,
            bits_per_weight=written.bits,
            matched=tuple(s for s in source.matched if s != "frames" or sampling == architecture.sampling),
        )
        whole = 4 * architecture.parameters <= EXPORT_ROOM
        staged, verification = target.self_check(Bundle(folder, manifest), whole, provider, progress)
        manifest = staged.manifest
        mend = "a higher --precision" if calibrated else "--calib, or a higher --precision"
        verification.require(f"The {recipe.name} export", f"Nothing was written. Try {mend}.")
        if engines := target.compile(staged, progress):
            manifest = manifest.model_copy(update={"engines": engines, "files": _records(folder)})
        write_manifest(folder, manifest)  # Last, so that a killed export leaves nothing that opens.

    remember_sources(origins, model, source.adapter_folder)
    notes = [
        *architecture.notes,
        *source.notes,
        *source.hint.notes,
        *(calibration_set.notes if calibration_set else ()),
        *written.notes,
        *refusal,
        *(calibration.notes if calibration else ()),
        *(estimator.notes if estimator else ()),
    ]
    if widened := written.widened + ["the KV cache"] * (manifest.shape != written.shape):
        notes.append(f"These compute in fp32, since fp16 can't hold their values: {', '.join(widened)}.")
    if written.wide_attention:
        notes.append(
            "On a GPU, the attention of these is in fp32, which is slower, since fp16 would change its "
            f"result: {', '.join(written.wide_attention)}."
        )
    if (distance := verification.checks[-1].value) > _CLOSE_KL:
        notes.append(
            f"The mean KL on the built-in probes is {distance:.2f}, so some answers will differ. "
            f"To come closer, try {mend}."
        )
    if source.hint.matched and not source.matched:
        notes.append("A setting has changed since `deixis match` wrote hint.json, so run it again.")
    if sees_hands and calibration and not calibration.record.positions["hand"]:
        cure = "videos in which someone points" if estimator else "questions that name their keypoints"
        notes.append(f"No calibration frame had a hand. Calibrate on {cure}.")
    if not sees_hands:
        notes.append(NO_ADAPTER)
    bundle = Bundle(Path(output), read_manifest(Path(output)))
    return Exported(bundle, verification, written.bits, notes, target.remaining_steps(manifest))


def _require_libraries(target: ExportBackend, provider: Checker) -> None:
    """What the self-check needs, so that its absence is found before any work."""
    if provider not in ("cpu", "cuda"):
        raise InputError(f"--provider must be cpu or cuda for an export, not {provider!r}.")
    if provider == "cuda" and not torch.cuda.is_available():
        raise InputError("CUDA was asked for, and torch has no GPU here. Pass --provider cpu.")
    target.require_libraries(provider)


def _recipe(
    target: ExportBackend, precision: str | None, recipe: str | Path | Recipe | None, calibrated: bool
) -> Recipe | None:
    if precision == "auto":
        raise InputError(
            "For the precision auto, call deixis.parity.search.search, which judges each bundle."
        )
    if recipe is not None and precision is not None:
        raise InputError("--recipe gives each layer its precision. Leave out --precision.")
    if recipe is not None:
        return target.admit(recipe if isinstance(recipe, Recipe) else read_recipe(recipe), calibrated)
    return None if precision is None else target.admit(target.recipe(precision, calibrated), calibrated)


def _rotation(source: Source, asked: int | str, gains: bool) -> tuple[Rotation | None, list[str]]:
    """With a note if it would gain by one, and can't take it."""
    if asked == "off" or (asked == "auto" and not gains):
        return None, []
    if (reason := why_not_rotated(source)) and asked != "auto":
        raise InputError(f"This model can't be rotated, because {reason}. Leave out --rotation.")
    if reason:
        return None, [f"The decoder is not rotated, because {reason}."]
    return Rotation(seed=0 if asked == "auto" else asked, width=source.architecture.decoder.width), []


def _context(source: Source, context: int | None, frames: int) -> int:
    most = source.architecture.decoder.context
    if context is not None and not MIN_CONTEXT <= context <= most:
        raise InputError(f"--context must be between {MIN_CONTEXT} and this model's {most}, not {context}.")
    return context or min(most, max(_USUAL_CONTEXT, context_for(source.architecture, frames)))


def _write_tokenizer(source: Source, folder: Path) -> None:
    tokenizer = read_tokenizer(source.checkpoint)
    if tokenizer.get_vocab_size() > source.architecture.decoder.vocabulary:
        raise InputError(
            f"The tokenizer has {tokenizer.get_vocab_size():,} tokens, and {source.checkpoint.name} has "
            f"embeddings for {source.architecture.decoder.vocabulary:,}. {SAVE_TABLES}"
        )
    (folder / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")


def _records(folder: Path) -> dict[str, FileRecord]:
    return {p.name: FileRecord(bytes=p.stat().st_size, sha256=sha256(p)) for p in sorted(folder.iterdir())}
