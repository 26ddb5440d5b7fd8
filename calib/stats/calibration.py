"""What a model does on the user's own videos: measured once, cached, and shared by every backend."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import torch

from deixis.calib.datasets.calibration_set import CalibrationSet
from deixis.calib.quant.activations import input_errors
from deixis.calib.quant.gptq import gptq
from deixis.calib.quant.mixing import mixed
from deixis.calib.quant.quantize import QuantizationScheme, Quantized
from deixis.calib.quant.smoother import Smoother
from deixis.calib.stats.hessians import layer_hessians, position_weights
from deixis.calib.stats.prompts import TEXT, Pack, make_packs
from deixis.calib.stats.ranges import Range, range_arrays, ranges_from, recording
from deixis.calib.stats.sensitivity import measure
from deixis.calib.stats.store import Arrays, keep, place, recall
from deixis.devices.memory import EXPORT_ROOM
from deixis.errors import InputError
from deixis.models.reference.runner import ReferenceRunner, answerer_on
from deixis.models.rotation import rotated
from deixis.models.source import Source
from deixis.runtime.bundle.manifest import Calibrated
from deixis.runtime.bundle.rotation import Rotation, mix_blocks
from deixis.runtime.hands.hand import HandSource
from deixis.runtime.inputs.prompt import HAND, VISUAL
from deixis.runtime.system.hashing import digest
from deixis.runtime.types import Floats, Progress

_Result = TypeVar("_Result")


class Calibration:
    """`weights` is the hash of the source. `ranges` cover the calibration set and the `probed` ones.

    `estimator_name` names the one that `estimator` gives, if it gives one.
    The prompts are made once, by the plain `source`. All else is of the model with its `rotation`.
    It runs on a GPU if torch has one. Unless it `needs_gpu`, the CPU takes over from one that is too small.
    """

    def __init__(
        self,
        source: Source,
        weights: str,
        rotation: Rotation | None,
        calibration_set: CalibrationSet,
        frames: int,
        probed: Mapping[str, Range],
        estimator: Callable[[], HandSource | None],
        estimator_name: str | None,
        needs_gpu: bool,
        progress: Progress,
    ) -> None:
        self._device, self._needs_gpu = (
            torch.device("cuda" if torch.cuda.is_available() else "cpu"),
            needs_gpu,
        )
        self.notes: list[str] = []
        self._source, self._progress = rotated(source, rotation), progress
        self._folder = place("calibrations", weights, calibration_set.digest, frames, estimator_name)
        prompts = self._cached("prompts", lambda: self._encode(source, calibration_set, frames, estimator))
        self._packs = [
            Pack(*(prompts[f"{n}.{field.name}"] for field in fields(Pack))) for n in range(prompts["packs"])
        ]
        if rotation is not None:
            self._folder /= digest(rotation.model_dump())[:16]
            self._folder.mkdir(exist_ok=True)
            self._packs = [replace(pack, rows=rotation.apply(pack.rows)) for pack in self._packs]
        self._kinds = np.concatenate([pack.kinds for pack in self._packs])
        self._measured = self._cached("sensitivity", self._measure)
        seen = ranges_from(prompts | self._measured)
        self.ranges = {name: each | seen.get(name, each) for name, each in probed.items()}
        self._smoother = Smoother(self._source, self.ranges)
        kinds = {"visual": VISUAL, "hand": HAND, "text": TEXT}
        self.record = Calibrated(
            videos=tuple(calibration_set.hashes),
            positions={name: int((self._kinds == kind).sum()) for name, kind in kinds.items()},
            longest=max(pack.longest for pack in self._packs),
        )

    def prepare(self, schemes: Mapping[str, Sequence[QuantizationScheme]]) -> dict[str, list[float]]:
        """Rounds each layer in each of its schemes, and estimates the KL that this alone causes."""
        return self._run(lambda: self._prepare(schemes))

    def _prepare(self, schemes: Mapping[str, Sequence[QuantizationScheme]]) -> dict[str, list[float]]:
        effects = {
            (name, scheme): float(stored["effect"])
            for name in schemes
            for scheme in schemes[name]
            if (stored := recall(self._path(name, scheme)))
        }
        left = {
            name: [scheme for scheme in schemes[name] if (name, scheme) not in effects] for name in schemes
        }

        def weights(name: str) -> Floats | None:
            gradients = self._measured[f"positions.{name}"]
            return position_weights(self._kinds, gradients) if left.get(name) else None

        hessians = layer_hessians(self._source, self._packs, weights, self._device, self._progress)
        for name, hessian in hessians if any(left.values()) else ():
            for scheme in dict.fromkeys(left[name]):
                effects[name, scheme] = self._round(name, hessian, scheme)
            del hessian
        return {name: [effects[name, scheme] for scheme in schemes[name]] for name in schemes}

    def rounded(self, name: str, scheme: QuantizationScheme) -> Quantized:
        """Of a layer that was prepared. A smoothed one is smoothed by `ranges`."""
        if (stored := recall(self._path(name, scheme))) is None:
            raise InputError(f"{self._folder} was changed during the export. Run the export again.")
        return Quantized(stored["values"], stored["scales"])

    def _cached(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        if (arrays := recall(path := self._folder / f"{name}.npz")) is None:
            keep(path, arrays := self._run(make))
            gc.collect()  # PEFT's layers and their hooks hold the model in cycles.
        return arrays

    def _run(self, work: Callable[[], _Result]) -> _Result:
        try:
            return work()
        except torch.OutOfMemoryError as error:
            if self._needs_gpu:
                raise InputError(
                    "The GPU has too little free memory to calibrate this model. Pass --provider cpu."
                ) from error
        finally:
            torch.cuda.empty_cache()
        self._device = torch.device("cpu")
        self.notes.append("The GPU had too little free memory to calibrate, so that was finished on the CPU.")
        return work()

    def _encode(
        self,
        source: Source,
        calibration_set: CalibrationSet,
        frames: int,
        estimator: Callable[[], HandSource | None],
    ) -> Arrays:
        runner = ReferenceRunner(source, self._device, EXPORT_ROOM)
        model = answerer_on(runner, source)
        model.sampling = model.sampling.with_frames(frames)
        vision = [name for name in source.architecture.linears if not name.startswith("decoder.")]
        with recording(runner.reference, vision) as ranges:
            packs = list(make_packs(calibration_set, model, estimator, self._progress))
        arrays = {f"{n}.{name}": each for n, pack in enumerate(packs) for name, each in vars(pack).items()}
        return arrays | range_arrays(ranges) | {"packs": np.array(len(packs))}

    def _measure(self) -> Arrays:
        with TemporaryDirectory(dir=self._folder) as scratch:
            found = measure(self._source, self._packs, Path(scratch), self._device, self._progress)
        arrays = range_arrays({name: each.range for name, each in found.items()})
        arrays |= {f"positions.{name}": each.positions for name, each in found.items()}
        return arrays | {f"outputs.{name}": each.outputs for name, each in found.items()}

    def _round(self, name: str, hessian: torch.Tensor, scheme: QuantizationScheme) -> float:
        weights = self._source.tensor(f"{name}.weight")
        if scheme.mix > 1:
            weights, hessian = (
                mix_blocks(weights, scheme.mix),
                mixed(mixed(hessian, scheme.mix).T, scheme.mix),
            )
        if scheme.smooth:
            weights *= (factors := self._smoother(name, scheme.mix))
            divisors = torch.from_numpy(factors).to(hessian.device)
            hessian = (hessian / divisors).div_(divisors[:, None])
        rounded, errors = gptq(weights.T, hessian, scheme)
        if scheme.rounds_inputs:
            noise = input_errors(self._smoother.peak(name, scheme), hessian.diagonal().cpu().numpy(), scheme)
            errors += np.square(weights, out=weights) @ noise
        answers = sum(len(pack.answers) for pack in self._packs)
        effect = float(errors @ self._measured[f"outputs.{name}"]) / 2 / answers
        keep(self._path(name, scheme), vars(rounded) | {"effect": effect})
        return effect

    def _path(self, name: str, scheme: QuantizationScheme) -> Path:
        return self._folder / str(scheme) / f"{name}.npz"
