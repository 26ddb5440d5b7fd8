"""A checkpoint together with its adapter folder: the model that is to be exported."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import interpolate

from deixis.errors import InputError
from deixis.models.checkpoint.files import Tensors, some
from deixis.models.checkpoint.fine_tune import FineTune, mlps_beside, read_fine_tune
from deixis.models.checkpoint.hint import HINT, Hint, find_hint, read_hint
from deixis.models.checkpoint.key_map import KeyMap, find_key_map, map_keys, place
from deixis.models.checkpoint.keypoint_mlp import only_one, take_mlps
from deixis.models.checkpoint.lora import LORA_CONFIG, Lora
from deixis.models.checkpoint.pairing import require_base
from deixis.models.checkpoint.tokenizer import read_tokenizer, tokenizer_files
from deixis.models.checkpoint.vocabulary import find_resizing
from deixis.models.families.architecture import Architecture
from deixis.models.families.registry import family_of, open_checkpoint
from deixis.models.keypoint_adapter import KEYPOINT_ADAPTER, load_keypoint_adapter
from deixis.runtime.bundle.manifest import Origin, Stage
from deixis.runtime.inputs.prompt import Prompter
from deixis.runtime.system.hashing import digest, sha256
from deixis.runtime.types import Floats

DEMO = "demo"
DEMO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def adapter_folder(adapter: str | Path | None) -> Path | None:
    """The string "demo" names the adapter that ships; "./demo" is a folder."""
    if adapter == DEMO:
        if (Path(DEMO) / KEYPOINT_ADAPTER).exists() and not Path(DEMO).samefile(
            Path(__file__).with_name(DEMO)
        ):
            raise InputError("--adapter demo names the one that ships, and ./demo holds another. Say ./demo.")
        return Path(__file__).with_name(DEMO)
    if adapter is not None and not Path(adapter).is_dir():
        raise InputError(f"There is no adapter folder {adapter}. Check the path.")
    return None if adapter is None else Path(adapter)


class Source:
    """Checks names and shapes at once, and reads the values a tensor at a time.

    `base` is by the names in the transformers model. `loras` apply to it in order. `notes` say what was
    found where the files' names don't tell.
    `trust_base` is for a pair that an export has already accepted.
    """

    def __init__(
        self,
        model: str | Path,
        adapter: str | Path | None = None,
        hint: Hint | None = None,
        *,
        revision: str | None = None,
        trust_base: bool = False,
    ) -> None:
        self.adapter_folder = folder = adapter_folder(adapter)
        self.checkpoint = checkpoint = open_checkpoint(model, folder, revision)
        self.hint = hint or read_hint(folder, checkpoint.folder)
        self.architecture = self.describe(self.hint)
        with family_of(checkpoint, self.hint) as family:
            self._weights = family.weights(checkpoint)
        tuned = read_fine_tune(folder, self._weights.paths)
        self.notes = [f"Took {some(each)} from {path.name}." for path, each in tuned.trained.items()]
        stored = self._find_keypoint_adapter(tuned)
        if resizing := find_resizing(tuned, self.architecture.decoder.vocabulary):
            self.checkpoint = checkpoint.with_vocabulary(resizing.after)
            self.architecture, stored = self.describe(self.hint), resizing.apply(stored)
            self.notes.append(str(resizing))
        shapes, key_maps = self.architecture.shapes, self.architecture.key_maps
        key_map = find_key_map(shapes, key_maps, _shapes(stored), checkpoint.name)
        self.base = self._match_tensors(stored, key_map, tuned)
        self.loras = [Lora(self._weights.lora, shapes, [key_map], self.base)] if self._weights.lora else []
        if folder is not None and tuned.lora is not None:
            self.loras.append(Lora(tuned.lora, shapes, key_maps, self.base))
            if not trust_base:
                require_base(
                    tuned.lora.settings.base_model_name_or_path, checkpoint, self._weights.paths, folder
                )
        if resizing:
            resizing.require_tables(stored, self.base, self.loras)
        self._adapter_files = [] if folder is None else self._files_used(folder, tuned)

    def describe(self, hint: Hint) -> Architecture:
        """The same model with other settings."""
        with family_of(self.checkpoint, hint) as family:
            return family.describe(self.checkpoint, hint)

    @property
    def settings_digest(self) -> str:
        """Of all that shapes the model's input."""
        rules = self.architecture.prompt, self.architecture.pixels, self.architecture.sampling
        hands = self.hint.model_dump(include={"tau", "joints", "flatten", "norm", "norm_eps", "gelu"})
        dumped = (rule.model_dump(exclude_defaults=True) for rule in rules)
        return digest(*dumped, hands, self.architecture.vision.tokens)[:16]

    @property
    def matched(self) -> tuple[Stage, ...]:
        """What `deixis match` has confirmed, unless a setting has changed since."""
        record = self.hint.matched
        return record.stages if record and record.settings == self.settings_digest else ()

    def has(self, name: str) -> bool:
        return self.architecture.path(name) is not None

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return self.architecture.shapes.get(self.architecture.path(name) or "", ())

    @property
    def tied(self) -> bool:
        """Whether the head is still the embedding table, with every LoRA merged."""
        ends = [self.architecture.modules[f"decoder.{part}"] for part in ("head", "embed")]
        tuned = any(
            end in lora.updates or f"{end}.weight" in lora.whole for lora in self.loras for end in ends
        )
        return not tuned and self.base[f"{ends[0]}.weight"] is self.base[f"{ends[1]}.weight"]

    def tensor(self, name: str) -> Floats:
        """A tensor by its layer's name, such as `decoder.0.q.weight`, with the LoRA merged in.

        The position table has a row for each patch, in order. A patch of several frames has their channels
        one after another.
        """
        tensor, spec = self.merged(self.architecture.path(name) or name, self.loras), self.architecture.vision
        if name == "vision.patch.weight" and spec.group > 1:
            tensor = tensor.transpose(1, 2).flatten(1, 2)
        if name == "vision.position.weight" and spec.position_ids:
            tensor = tensor[list(spec.position_ids)]
        if name == "vision.position.weight" and spec.rope_theta:
            square = tensor.T.unflatten(1, (math.isqrt(len(tensor)), -1))[None]
            tensor = interpolate(square, spec.sides, mode="bilinear", align_corners=True)[0].flatten(1).T
        return tensor.contiguous().numpy()

    def layer_scale(self, name: str) -> Floats:
        """What a tower multiplies a linear layer's outputs by, which for most layers is 1."""
        block, _, part = name.rpartition(".")
        scale = {"o": f"{block}.scale1", "fc2": f"{block}.scale2"}.get(part, "")
        return self.tensor(scale) if self.has(scale) else np.ones(1, np.float32)

    def merged(self, path: str, loras: Sequence[Lora], into: torch.Tensor | None = None) -> torch.Tensor:
        tensor = self.base[path].read(into)
        for lora in loras:
            tensor = lora.apply(path, tensor)
        return tensor.contiguous()

    def prompter(self) -> Prompter:
        return self.architecture.prompter(read_tokenizer(self.checkpoint).to_str())

    def origins(self) -> dict[str, Origin]:
        checkpoint = self.checkpoint
        configs = [checkpoint.folder / "config.json", *checkpoint.folder.glob("*processor_config.json")]
        hashes = _hashes(
            [*sorted([*configs, *tokenizer_files(checkpoint)]), *self._weights.paths, *self._beside]
        )
        origins = {"model": Origin(name=checkpoint.name, revision=checkpoint.revision, sha256=hashes)}
        if self.adapter_folder is not None:
            name = self.adapter_folder.resolve().name
            origins["adapter"] = Origin(name=name, sha256=_hashes(self._adapter_files))
        return origins

    def _find_keypoint_adapter(self, tuned: FineTune) -> Tensors:
        """The adapter folder's goes before the model's own. Returns the model's other tensors."""
        checkpoint, weights = self.checkpoint, self._weights
        inside, stored = take_mlps(weights.tensors, "the model's own weights")
        homes = [checkpoint.folder, *(path.parent for path in checkpoint.companions)]
        beside = {} if tuned.mlps else mlps_beside(homes, weights.paths)
        self._beside = [*beside, *([checkpoint.folder / HINT] * self._has_models_hint)]
        self.mlp = only_one(tuned.mlps or [*inside, *(each for mlps in beside.values() for each in mlps)])
        width = self.architecture.decoder.width
        self.keypoint_adapter = load_keypoint_adapter(self.mlp, width, self.hint) if self.mlp else None
        if self.mlp and (self.mlp.where != KEYPOINT_ADAPTER or not self.mlp.has_own_names):
            self.notes.append(f"Found the keypoint adapter: {self.mlp}.")
        if tuned.mlps and inside:
            self.notes.append(
                "The model's own weights hold a keypoint adapter too. Took the adapter folder's."
            )
        return stored

    @property
    def _has_models_hint(self) -> bool:
        found = find_hint(self.adapter_folder, self.checkpoint.folder)
        return found is not None and found.parent != self.adapter_folder

    def _match_tensors(self, stored: Tensors, key_map: KeyMap, tuned: FineTune) -> Tensors:
        """A tensor that the network doesn't use may be absent."""
        architecture, name = self.architecture, self.checkpoint.name
        shapes, mend = architecture.shapes, "Save the whole model again."
        base, origins = place(stored, shapes, key_map, name, mend), dict[str, Path]()
        for path, tensors in tuned.trained.items():
            theirs = find_key_map(shapes, architecture.key_maps, _shapes(tensors), path)
            placed = place(tensors, shapes, theirs, path, "Export it with its own model, or move it away.")
            for twice in placed.keys() & origins.keys():
                raise InputError(
                    f"Both {origins[twice]} and {path} hold {twice}. Keep only the one that you mean."
                )
            base, origins = base | placed, origins | dict.fromkeys(placed, path)
        head, table = (f"{architecture.modules[f'decoder.{part}']}.weight" for part in ("head", "embed"))
        if architecture.tied and head not in base and table in base:
            base[head] = base[table]
        layers = [f"{path}.{role}" for path in architecture.modules.values() for role in ("weight", "bias")]
        if missing := {*layers, *architecture.tensors.values()} & shapes.keys() - base.keys():
            raise InputError(f"{name} lacks {some(map_keys(missing, key_map))}. {mend}")
        return base

    def _files_used(self, folder: Path, tuned: FineTune) -> list[Path]:
        names = [LORA_CONFIG, HINT, *["config.json"] * (self.architecture.vision.pooling is not None)]
        if not (used := [*tuned.paths, *(folder / name for name in names if (folder / name).exists())]):
            raise InputError(f"{folder} holds no weights and no {HINT}. Check the path.")
        return used


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _hashes(paths: list[Path]) -> dict[str, str]:
    return {path.name: sha256(path) for path in paths}
