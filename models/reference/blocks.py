"""The decoder one block at a time, with the LoRA merged, for work that looks inside each linear layer."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from deixis.models.source import Source

Seen = dict[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Places:
    """Where each row of a packed sequence stands, and which rows it sees."""

    positions: Tensor
    mask: Tensor


class Blocks:
    """Loads the blocks of a model's decoder on demand, as transformers' own modules."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self._source, self.device = source, device
        with init_empty_weights(include_buffers=False):
            self._skeleton = source.architecture.build()

    def __getitem__(self, number: int) -> "Block":
        """The block after the last one is the final norm with the head."""
        architecture = self._source.architecture
        paths, is_head = architecture.modules, number == architecture.decoder.layers
        if is_head:
            module: nn.Module = nn.Sequential(
                self._load(paths["decoder.norm"]), self._load(paths["decoder.head"])
            )
            return Block(
                module, {"decoder.head": module.get_submodule("1")}, None, architecture.decoder.width
            )
        module = self._load(path := _parent(paths[f"decoder.{number}.norm1"]))
        names = [name for name in architecture.linears if name.startswith(f"decoder.{number}.")]
        linears = {name: module.get_submodule(paths[name].removeprefix(f"{path}.")) for name in names}
        rotary = self._skeleton.get_submodule(_parent(paths["decoder.norm"])).rotary_emb
        return Block(module, linears, rotary.to(self.device), architecture.decoder.width)

    def _load(self, path: str) -> nn.Module:
        module, source = deepcopy(self._skeleton.get_submodule(path)), self._source
        state = {
            name: source.merged(f"{path}.{name}", source.loras).to(self.device)
            for name in module.state_dict()
        }
        module.load_state_dict(state, assign=True)
        return module.eval().requires_grad_(False)


class Block:
    """One block with its weights. After a run, `seen` holds each linear layer's input and output."""

    def __init__(
        self, module: nn.Module, linears: dict[str, nn.Module], rotary: nn.Module | None, width: int
    ) -> None:
        self._module, self._rotary, self.linears, self._width = module, rotary, linears, width
        self.is_head = rotary is None
        self.seen: Seen = {}
        for name, linear in linears.items():
            linear.register_forward_hook(partial(_record, self.seen, name))

    def logits(self, hidden: Tensor) -> Tensor:
        """For the head, which takes any rows alone."""
        return self._module(hidden)

    def run(self, hidden: Tensor, places: Places) -> Tensor:
        """The block's output. The head's block stops after its norm, which gives the head's input."""
        if self._rotary is None:
            return self._module.get_submodule("0")(hidden)
        stream, later = hidden[:, : self._width], hidden[:, self._width :]
        rotations = self._rotary(stream, places.positions.movedim(0, -1).unsqueeze(-2))
        result = self._module(
            stream[None], attention_mask=places.mask[None, None], position_embeddings=rotations
        )[0]
        if not later.shape[1]:
            return result
        return torch.cat([result + later[:, : self._width], later[:, self._width :]], 1)  # DeepStack.


def _record(seen: Seen, name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    seen[name] = inputs[0].flatten(0, -2), output


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
