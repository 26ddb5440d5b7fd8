"""From a checkpoint and an adapter to a bundle that has checked itself."""

import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from deixis.calib.probes import CHECKS, RANGES, run_probes
from deixis.calib.quantize import largest
from deixis.calib.ranges import HALF_LIMIT, Range, recording
from deixis.calib.recipe import RECIPES
from deixis.devices.memory import EXPORT_ROOM
from deixis.errors import InputError
from deixis.export.graphs.layers import LayerPlan
from deixis.export.hand_models import FOLDER_VARIABLE, HandModel, get_hand_models, write_hand_models
from deixis.export.layerwise import LayerwiseRunner
from deixis.export.onnx_writer import write_graphs
from deixis.export.planning import plan_for, require_room
from deixis.export.staging import staging
from deixis.export.target import find_target
from deixis.export.trt_writer import check_graph, write_engines
from deixis.models.reference import Reference
from deixis.models.source import Source
from deixis.models.tokenizer import read_tokenizer
from deixis.runtime.backends.onnx import OnnxRunner
from deixis.runtime.bundle import EMBEDDINGS, GOLDEN, TOKENIZER, Bundle, sha256
from deixis.runtime.cache import remember_sources
from deixis.runtime.manifest import (
    Backend,
    FileRecord,
    HandRule,
    Manifest,
    Precision,
    Shape,
    read_manifest,
    write_manifest,
)
from deixis.runtime.model import NO_ADAPTER
from deixis.runtime.replay import Replayable, Verification, replay
from deixis.runtime.tensorrt.library import RTX, open_library
from deixis.runtime.types import Progress, quiet

MIN_CONTEXT = 512
_CLOSE_KL = 0.05


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    verification: Verification
    bits_per_weight: dict[str, float]
    notes: list[str]


def export(
    model: str | Path,
    output: str | Path,
    *,
    adapter: str | Path | None = None,
    backend: Backend | None = None,
    device: str | Path | None = None,
    precision: Precision | None = None,
    frames: int | None = None,
    hands: Literal["mediapipe", "none"] | None = None,
    hand_models: str | Path | None = None,
    context: int | None = None,
    progress: Progress = quiet,
) -> Exported:
    """Raises `InputError` for bad input and `CheckError` for a broken result; `output` is then untouched.

    With a device, the plan comes first, and gives the default precision. With none, that is int8.
    """
    target = find_target(backend, device)
    target.require(precision)
    compiler = open_library(RTX) if target.compiles else None
    if target.device is not None:
        planned = plan_for(
            model, target, adapter=adapter, precision=precision, frames=frames, context=context
        )
        require_room(planned)
        precision = planned.precision
        if target.on_gpu:  # A CPU touches only the part of the KV cache that it uses. A GPU takes it all.
            context = planned.context
    precision = precision or "int8"

    with staging(Path(output)) as folder:
        progress("Fetching and reading the checkpoint", 0, 1)
        source = Source(model, adapter)
        architecture, sees_hands = source.architecture, source.keypoint_adapter is not None
        context, sampling = _context(source, context), architecture.sampling.with_frames(frames)
        estimator = _estimator(hands, hand_models, sees_hands)
        origins = source.origins()
        if estimator:
            origins["hands"] = write_hand_models(estimator, folder)

        ranges = _run_reference(source, folder, progress)
        gc.collect()  # PEFT's layers and their hooks hold the model in cycles.
        plan = {
            name: target.plan_layer(name, wanted, len(ranges[name].inputs), ranges[name].fits_half)
            for name, wanted in RECIPES[precision].resolve(architecture.linears).items()
        }
        shape = _shape(source, plan, context)
        _write_embeddings(source, folder, precision)
        bits = write_graphs(folder, source, plan, ranges, shape, progress, tuned=target.backend == "onnx")

        manifest = Manifest(
            backend=target.backend,
            device=None if target.device is None else target.device.name,
            precision=precision,
            family=architecture.family,
            origins=origins,
            recipe={name: str(layer) for name, layer in plan.items()},
            shape=shape,
            prompt=architecture.prompt,
            pixels=architecture.pixels,
            sampling=sampling,
            hands=HandRule(
                adapter=sees_hands,
                estimator="mediapipe" if estimator else None,
                convention=source.hint.joints,
                tau=source.hint.tau,
            ),
            limits=RECIPES[precision].limits,
            engines={},
            files=_records(folder),
            choices=architecture.notes,
        )
        staged = Bundle(folder, manifest)
        verification = replay(staged, _checker(staged, architecture.parameters), progress)
        verification.require(f"The {precision} export", "Nothing was written. Try a higher --precision.")
        if target.backend == "trt":
            for graph in folder.glob("*.onnx"):
                check_graph(graph)
        if compiler and target.device and target.device.sm:
            engines = write_engines(staged, compiler, target.device.sm, progress)
            manifest = manifest.model_copy(update={"engines": engines, "files": _records(folder)})
        write_manifest(folder, manifest)  # Last, so that a killed export leaves nothing that opens.

    remember_sources(origins, model, source.adapter_folder)
    notes = list(architecture.notes)
    half = any(layer.compute is np.float16 for layer in plan.values())
    if half and (widened := [name for name in plan if not ranges[name].fits_half]):
        notes.append(f"These compute in fp32, since their values near fp16's limit: {', '.join(widened)}.")
    if (whole := verification.checks[-1].value) > _CLOSE_KL:
        notes.append(
            f"At a mean KL of {whole:.2f}, some answers will differ. A higher --precision is closer."
        )
    if not sees_hands:
        notes.append(NO_ADAPTER)
    return Exported(Bundle(Path(output), read_manifest(Path(output))), verification, bits, notes)


def _estimator(hands: str | None, folder: str | Path | None, sees_hands: bool) -> dict[HandModel, bytes]:
    """By default it is included if the model has a use for it, or its models are at hand."""
    if hands not in (None, "mediapipe", "none"):
        raise InputError(f"--hands must be mediapipe or none, not {hands!r}.")
    wanted = hands != "none" and (hands or sees_hands or folder or os.environ.get(FOLDER_VARIABLE))
    return get_hand_models(folder) if wanted else {}


def _context(source: Source, context: int | None) -> int:
    most = source.architecture.decoder.context
    if context is not None and not MIN_CONTEXT <= context <= most:
        raise InputError(f"--context must be between {MIN_CONTEXT} and this model's {most}, not {context}.")
    return context or most


def _run_reference(source: Source, folder: Path, progress: Progress) -> dict[str, Range]:
    """Writes the tokenizer and the golden data. The model is let go before any graph is loaded."""
    architecture = source.architecture
    tokenizer = read_tokenizer(source.checkpoint)
    if tokenizer.get_vocab_size() > architecture.decoder.vocabulary:
        raise InputError(
            f"The tokenizer of {source.checkpoint.name} has more tokens than its model. Check it."
        )
    (folder / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
    prompter, reference = source.prompter(), Reference(source, EXPORT_ROOM)
    with recording(reference, architecture.linears) as ranges:
        run_probes(RANGES, source, reference, prompter, progress)
    run_probes(CHECKS, source, reference, prompter, progress).save(folder / GOLDEN)
    return ranges


def _checker(bundle: Bundle, parameters: int) -> Replayable:
    return OnnxRunner(bundle, "cpu", None) if 4 * parameters <= EXPORT_ROOM else LayerwiseRunner(bundle)


def _shape(source: Source, plan: Mapping[str, LayerPlan], context: int) -> Shape:
    cached = [plan[f"decoder.{n}.{part}"] for n in range(source.architecture.decoder.layers) for part in "kv"]
    return source.architecture.shape(context, half_cache=all(layer.compute is np.float16 for layer in cached))


def _write_embeddings(source: Source, folder: Path, precision: Precision) -> None:
    table = source.tensor("decoder.embed.weight")
    if source.architecture.prompt.video_end:
        table = np.vstack([table, source.tensor("newline")])
    half = precision != "fp32" and largest(table, 0).max() <= HALF_LIMIT
    table = table.astype(np.float16) if half else table
    with (folder / EMBEDDINGS).open("wb") as file:  # np.save would hide the errno of a full disk.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(table))
        file.write(table.data)


def _records(folder: Path) -> dict[str, FileRecord]:
    return {p.name: FileRecord(bytes=p.stat().st_size, sha256=sha256(p)) for p in sorted(folder.iterdir())}
