"""A model with a fresh keypoint adapter and LoRA, and its loss."""

import hashlib
import io
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save
from torch import nn

from deixis.errors import InputError
from deixis.models.checkpoint.hint import HINT
from deixis.models.checkpoint.lora import LORA_CONFIG, LORA_WEIGHTS, read_settings
from deixis.models.keypoint_adapter import KEYPOINT_ADAPTER, KeypointAdapter
from deixis.models.reference.loading import load_model
from deixis.models.source import Source
from deixis.models.training.packing import Tree, tree_mask
from deixis.runtime.inputs.positions import positions_of
from deixis.runtime.inputs.prompt import HAND, VISUAL, Ids
from deixis.runtime.system.atomic import replacing
from deixis.runtime.types import Floats, Picture


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt, what fills its visual and hand places, and the tokens that should follow it."""

    ids: Ids
    pictures: Sequence[Picture]
    joints: Sequence[Floats]
    answer: Sequence[int]
    scored: bool
    """Whether its first token counts toward the accuracy that is shown."""


class TrainableModel(nn.Module):
    def __init__(
        self, source: Source, *, rank: int, alpha: float, hidden: int, vision: bool, bf16: bool, store: Path
    ) -> None:
        """A frozen vision tower's tokens are kept in `store`."""
        super().__init__()
        self._source, self._store = source, None if vision else store
        architecture = source.architecture
        self.adapter = KeypointAdapter(hidden, architecture.decoder.width, source.hint)
        self.model = load_model(source, "cpu", math.inf, merge=True)
        for layer in self.model.modules() if bf16 else ():
            if isinstance(layer, nn.Linear) and layer.weight is not self.model.get_input_embeddings().weight:
                layer.bfloat16()
        towers = ("decoder.", "vision.") if vision else ("decoder.",)
        attention = [
            n
            for n in architecture.linears
            if n.startswith(towers) and n.endswith((".q", ".k", ".v", ".qkv", ".o"))
        ]
        targets = [architecture.modules[name] for name in attention]
        self._peft = [
            get_peft_model(self.model, LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets))
        ]

    def start_from(self, folder: Path) -> None:
        """Takes the weights of an adapter that `save` wrote with the same settings."""
        (peft,) = self._peft
        wanted = {
            LORA_WEIGHTS[0]: get_peft_model_state_dict(peft, save_embedding_layers=False),
            KEYPOINT_ADAPTER: self.adapter.state_dict(),
        }
        if absent := [name for name in (*wanted, LORA_CONFIG) if not (folder / name).is_file()]:
            raise InputError(
                f"{folder} has no {absent[0]}. --start takes a folder that `deixis train` wrote."
            )
        found = {name: load_file(folder / name) for name in wanted}
        saved = read_settings(folder / LORA_CONFIG)
        if saved.lora_alpha != peft.peft_config["default"].lora_alpha or any(
            _shapes(found[name]) != _shapes(wanted[name]) for name in wanted
        ):
            raise InputError(
                f"{folder} was trained with --rank {saved.r} --alpha {saved.lora_alpha:g}. Pass those, and "
                "the same model, --hidden and --vision as then."
            )
        set_peft_model_state_dict(peft, found[LORA_WEIGHTS[0]])
        self.adapter.load_state_dict(found[KEYPOINT_ADAPTER])

    def forward(self, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss, and for each scored example whether it was right."""
        device, shape = self.adapter.fc1.weight.device, self._source.architecture.shape()
        tree, sources = Tree(), dict[bytes, torch.Tensor]()
        places, wanted, scored = list[int](), list[int](), list[int]()
        for example in examples:
            positions = positions_of(np.array([*example.ids, *example.answer[:-1]]), shape.position_grid)
            path = tree.add([*self._keys(example, sources), *example.answer[:-1]], positions.tolist())
            scored += [len(wanted)] * example.scored
            places += path[-len(example.answer) :]
            wanted += example.answer
        ids = torch.tensor([token if isinstance(token, int) else 0 for token in tree.tokens], device=device)
        text = self.model.get_input_embeddings()(ids)
        rows = [sources[t[0]][t[1]] if isinstance(t, tuple) else text[n] for n, t in enumerate(tree.tokens)]
        if shape.deepstack:
            rows = [nn.functional.pad(row, (0, shape.row_width() - len(row))) for row in rows]
        logits = self._source.architecture.decode(
            self.model,
            torch.stack(rows),
            torch.tensor(tree.positions, device=device),
            torch.tensor(places, device=device),
            attention_mask=torch.from_numpy(tree_mask(tree.parents)).to(device)[None, None],
            use_cache=False,
        )
        labels = torch.tensor(wanted, device=device)
        loss = nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
        idle = sum(weight.sum() for weight in self.adapter.parameters()) * 0  # A gradient even with no hand.
        return loss + idle, (logits.argmax(-1) == labels)[scored]

    def save(self, folder: Path) -> None:
        """The folder that `deixis export --adapter` reads."""
        (peft,) = self._peft
        config = peft.peft_config["default"]
        config.base_model_name_or_path = self._source.checkpoint.name
        config.target_modules = sorted(config.target_modules)
        config.inference_mode = True
        config.save_pretrained(str(folder))
        lora = get_peft_model_state_dict(peft, save_embedding_layers=False)
        for name, tensors in ((LORA_WEIGHTS[0], lora), (KEYPOINT_ADAPTER, self.adapter.state_dict())):
            (folder / name).write_bytes(save(tensors, {"format": "pt"}))  # `save_file` hides a full disk.
        hint = self._source.hint.model_dump_json(indent=2, exclude_none=True)
        (folder / HINT).write_text(hint + "\n", encoding="utf-8")

    def _keys(self, example: Example, sources: dict[bytes, torch.Tensor]) -> list[Hashable]:
        """The prompt, with a source and a row in place of each visual and hand token. It fills `sources`."""
        keys: dict[int, list[Hashable]] = {VISUAL: [], HAND: []}
        inputs: dict[int, Sequence[Any]] = {VISUAL: example.pictures, HAND: example.joints}
        for marker, arrays in inputs.items():
            for array in arrays:
                if (key := hashlib.sha256(array.tobytes()).digest()) not in sources:
                    sources[key] = self._see(array, key) if marker == VISUAL else self._feel(array)
                keys[marker] += [(key, row) for row in range(len(sources[key]))]
        architecture = self._source.architecture
        for marker in architecture.prompt.video_end:
            sources[b"newline"] = self.model.get_parameter(architecture.tensors["newline"])[None]
            keys[marker] = [(b"newline", 0)]
        queues = {marker: iter(each) for marker, each in keys.items()}
        return [next(queues[token]) if token in queues else token for token in example.ids.tolist()]

    def _see(self, picture: Picture, key: bytes) -> torch.Tensor:
        architecture, device = self._source.architecture, self.adapter.fc1.weight.device
        path = None if self._store is None else self._store / f"{key.hex()}.npy"
        if path is not None and path.exists():
            return torch.from_numpy(np.load(path)).to(device)
        pixels = torch.from_numpy(architecture.pixels.normalise(picture)).to(device)
        tokens = architecture.encode(self.model, pixels).float()
        if path is not None:
            np.save(buffer := io.BytesIO(), tokens.cpu().numpy())
            with replacing(path) as partial:  # NumPy's own writer would hide the errno of a full disk.
                partial.write_bytes(buffer.getbuffer())
        return tokens

    def _feel(self, joints: Floats) -> torch.Tensor:
        device = self.adapter.fc1.weight.device
        with torch.autocast(device.type, enabled=False):  # bf16 would turn the index finger by 11°.
            return self.adapter(torch.from_numpy(joints).to(device)[None])


def _shapes(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
