"""A model's shape as data: what a family gives, and what every writer reads.

Layers have the same names in every family:
    vision.patch, vision.N.{norm1,q,k,v,o,norm2,fc1,fc2}, vision.norm,
    projector, or projector.{norm,fc1,fc2}, and with DeepStack projector.N.{norm,fc1,fc2},
    decoder.embed, decoder.N.{norm1,q,k,v,q_norm,k_norm,o,norm2,gate,up,down}, decoder.norm, decoder.head
A tower may have vision.N.qkv for its three. So do the lone tensors:
    vision.position.weight, vision.cls, vision.N.{scale1,scale2}, newline
"""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import torch

from deixis.errors import InputError
from deixis.models.checkpoint.key_map import KeyMap
from deixis.runtime.bundle.manifest import CPU_CHUNK, Shape
from deixis.runtime.inputs.layout import PromptLayout
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.prompt import Prompter
from deixis.runtime.inputs.sampling import SamplingRule

Gelu = Literal["exact", "tanh"]
Pooling = Literal["bilinear", "average", "max"]
Newline = Literal["one_token", "grid", "frame", "no_token"]
"""A learnt token after the whole video, each row of a frame, each frame, or nowhere."""

_GELUS: dict[str, Gelu] = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}
_LINEAR = ("q", "k", "v", "qkv", "o", "fc1", "fc2", "gate", "up", "down", "head", "projector")
SIGLIP_LAYER = {
    "norm1": "layer_norm1",
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    "o": "self_attn.out_proj",
    "norm2": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}
_DECODER_LAYER = {
    "norm1": "input_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    "norm2": "post_attention_layernorm",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_HEAD_NORMS = {name: f"self_attn.{name}" for name in ("q_norm", "k_norm")}
DecoderKind = Literal["llama", "qwen2", "qwen3", "qwen3vl"]
"""As llama.cpp names them."""
_KINDS: dict[str, DecoderKind] = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_vl_text": "qwen3vl",
}


@dataclass(frozen=True)
class VisionSpec:
    """A pre-norm ViT. Each `merge` of rows × columns of patches goes through the projector as one token.

    Then `pooling` halves the grid of tokens, and the newlines go in.
    """

    layers: int
    width: int
    heads: int
    patch: int
    grid: int
    """The patches in a row."""
    merge: tuple[int, int]
    eps: float
    gelu: Gelu
    position_ids: tuple[int, ...] | None = None
    """The rows of the position table, if they are not simply in order."""
    final_eps: float | None = None
    """The last norm's, if it is not `eps`."""
    projector_gelu: Gelu = "exact"
    pooling: Pooling | None = None
    newline: Newline = "no_token"
    projector_eps: float = 1e-5
    rows: int | None = None
    """Of patches, if they are not as many as `grid`."""
    group: int = 1
    """The frames that it takes as one picture."""
    rope_theta: float | None = None
    """If set, queries and keys are rotated by their row and column, and the position table is stretched."""
    deepstack: tuple[int, ...] = ()
    """The layers whose results go through projectors of their own, and into the decoder's first layers."""

    def __post_init__(self) -> None:
        if any(count % side for count, side in zip(self.sides, self.merge, strict=True)):
            raise ValueError("{}×{} patches can't be merged {}×{}".format(*self.sides, *self.merge))

    @property
    def takes_any_size(self) -> bool:
        return self.rope_theta is not None

    @property
    def sides(self) -> tuple[int, int]:
        """The rows and columns of patches."""
        return self.rows or self.grid, self.grid

    @property
    def patches(self) -> int:
        return math.prod(self.sides)

    def pictures(self, frames: int) -> int:
        """How many the encoder gets."""
        return -(-frames // self.group)

    @property
    def cells(self) -> tuple[int, int]:
        """The grid of tokens after merging and pooling."""
        rows, columns = (count // side for count, side in zip(self.sides, self.merge, strict=True))
        odd = self.pooling == "bilinear"
        return ((rows + odd) // 2, (columns + odd) // 2) if self.pooling else (rows, columns)

    @property
    def newlines(self) -> int:
        """Within a frame."""
        return {"grid": self.cells[0], "frame": 1}.get(self.newline, 0)

    @property
    def tokens(self) -> int:
        return math.prod(self.cells) + self.newlines


@dataclass(frozen=True)
class DecoderSpec:
    """Llama's block. Qwen2's has biases, and Qwen3's has norms on each head, as their tensors show."""

    kind: DecoderKind
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    eps: float
    rope_theta: float
    rope_sections: tuple[int, ...] | None = None
    """For interleaved M-RoPE: how many of a head's frequencies follow the time, the row and the column."""

    @property
    def rope_axes(self) -> list[int]:
        """Which of a token's three positions each frequency follows."""
        sections = self.rope_sections or (0, 0, 0)
        return [at % 3 if at < 3 * sections[at % 3] else 0 for at in range(self.head_size // 2)]

    @property
    def cached_values(self) -> int:
        """The numbers that each token adds to the KV cache."""
        return 2 * self.layers * self.kv_heads * self.head_size


def decode_rows(
    model: Any, rows: torch.Tensor, positions: torch.Tensor, keep: Any, **more: Any
) -> torch.Tensor:
    """The logits of the positions that `keep` names. `more` is for the model, such as its cache."""
    return model(inputs_embeds=rows[None], position_ids=positions[None], logits_to_keep=keep, **more).logits[
        0
    ]


@dataclass(frozen=True)
class Network:
    """What a config alone tells."""

    family: str
    build: Callable[[], Any]
    """Makes the transformers model, with no weights loaded."""
    modules: Mapping[str, str]
    """From a layer's name to its path in the transformers model."""
    tensors: Mapping[str, str]
    """The same for a lone tensor."""
    key_maps: Sequence[KeyMap]
    tied: bool
    """Whether the embedding table serves as the head, if the files hold none."""
    encode: Callable[[Any, torch.Tensor], torch.Tensor]
    """Runs the transformers model from one frame's pixels to its tokens, of `Shape.row_width`."""
    vision: VisionSpec
    decoder: DecoderSpec
    sampling: SamplingRule
    notes: tuple[str, ...]
    """What was taken where the configs disagree."""
    decode: Callable[..., torch.Tensor] = field(default=decode_rows, kw_only=True)
    """Runs it from rows to logits, with the arguments of `decode_rows`."""

    def path(self, name: str) -> str | None:
        """A tensor's name in the transformers model, if this network uses it."""
        layer, _, role = name.rpartition(".")
        path = self.tensors.get(name) or (f"{self.modules[layer]}.{role}" if layer in self.modules else None)
        return path if path in self.shapes else None

    @property
    def linears(self) -> list[str]:
        return [name for name in self.modules if name.rpartition(".")[2] in _LINEAR]

    @property
    def norms(self) -> list[str]:
        return [name for name in self.modules if "norm" in name and self.path(f"{name}.weight")]

    @property
    def blocks(self) -> list[str]:
        """The transformer layers of both towers, such as `vision.0`."""
        return [name.removesuffix(".o") for name in self.modules if name.endswith(".o")]

    def matrix(self, name: str) -> tuple[int, ...]:
        """A linear layer's outputs and inputs."""
        return self.shapes[f"{self.modules[name]}.weight"]

    def completed(self, prompt: PromptLayout, pixels: PixelRule, *notes: str) -> "Architecture":
        own: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(Network)}
        own["notes"] += notes
        return Architecture(**own, prompt=prompt, pixels=pixels)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def shape(self, context: int | None = None, half_cache: bool = False) -> Shape:
        spec = self.decoder
        return Shape(
            width=spec.width,
            vocabulary=spec.vocabulary,
            layers=spec.layers,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            tokens_per_frame=self.vision.tokens,
            context=context or spec.context,
            chunk=CPU_CHUNK,
            cache_dtype="float16" if half_cache else "float32",
            deepstack=len(self.vision.deepstack),
            position_grid=self.vision.cells if spec.rope_sections else None,
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor of the real class, by its name there."""
        with torch.device("meta"):
            skeleton = self.build()
        return {key: tuple(tensor.shape) for key, tensor in skeleton.state_dict().items()}


@dataclass(frozen=True)
class Architecture(Network):
    """A network with the rules that make its input."""

    prompt: PromptLayout
    pixels: PixelRule

    def prompter(self, tokenizer_json: str) -> Prompter:
        return Prompter(self.prompt, tokenizer_json, self.vision.tokens, self.vision.group)


def builder(model_class: Any, config: Any) -> Callable[[], Any]:
    """The attention is named, because a config can ask for a kernel from the hub."""
    return lambda: model_class._from_config(deepcopy(config), attn_implementation="sdpa", dtype=torch.float32)


def layers_used(selected: int, layers: int) -> int:
    """For a tower whose features are `hidden_states[selected]`."""
    if not isinstance(selected, int) or not 0 < abs(selected) <= layers:
        raise ValueError(f"the vision tower has no layer {selected}")
    return selected % (layers + 1)


def gelu_kind(activation: str) -> Gelu:
    if activation not in _GELUS:
        raise InputError(f"The vision activation {activation!r} is not supported; only GELU is.")
    return _GELUS[activation]


def decoder_spec(config: Any) -> DecoderSpec:
    """From the text config of a transformers model."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Dynamic scaling starts only past `max_position_embeddings`, where no bundle's context reaches.
    scaling = "default" if rope.get("rope_type") == "dynamic" else rope.get("rope_type")
    found = (config.model_type, getattr(config, "hidden_act", None), scaling)
    sliding = getattr(config, "use_sliding_window", False)
    if config.model_type not in _KINDS or found[1:] != ("silu", "default") or sliding:
        raise InputError(
            "The language model ({}, activation {}, rotary scaling {}) is not supported. deixis exports "
            "Llama, Qwen2 and Qwen3 with SiLU, plain rotary positions and no sliding window.".format(*found)
        )
    return DecoderSpec(
        kind=_KINDS[config.model_type],
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        eps=config.rms_norm_eps,
        rope_theta=rope["rope_theta"],
    )


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """What shapes a language model, from a trainer's own config. Its leftovers can mislead transformers."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "head_dim", "max_position_embeddings")
    counts = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    rope = ("rope_theta", "rope_scaling", "rope_parameters")
    others = ("hidden_act", "rms_norm_eps", "use_sliding_window", "attention_bias", "mlp_bias")
    return {key: deepcopy(config[key]) for key in (*sizes, *counts, *rope, *others) if config.get(key)}


def stacked(name: str, path: str, layers: int, parts: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{name}.{n}.{ours}": f"{path}.{n}.{theirs}" for n in range(layers) for ours, theirs in parts.items()
    }


def decoder_modules(path: str, spec: DecoderSpec, head: str = "lm_head") -> dict[str, str]:
    parts = _DECODER_LAYER | (_HEAD_NORMS if spec.kind.startswith("qwen3") else {})
    return {
        "decoder.embed": f"{path}.embed_tokens",
        **stacked("decoder", f"{path}.layers", spec.layers, parts),
        "decoder.norm": f"{path}.norm",
        "decoder.head": head,
    }
