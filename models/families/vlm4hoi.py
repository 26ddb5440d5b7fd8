"""VLM4HOI: an EVA-g, four tokens of a row through one projection, and a Llama 2 with a LoRA."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Blip2VisionConfig, Blip2VisionModel, LlamaConfig, LlamaForCausalLM

from deixis.errors import InputError
from deixis.models.checkpoint.files import (
    Stored,
    Tensors,
    as_tensors,
    read_json,
    read_pickle,
    read_tensors,
    some,
)
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.key_map import SAME, KeyMap, unwrapped
from deixis.models.checkpoint.locate import Checkpoint, Weights, find_checkpoint
from deixis.models.checkpoint.lora import LoraFile, LoraSettings, split_lora
from deixis.models.checkpoint.tokenizer import token_ids
from deixis.models.families.architecture import (
    Architecture,
    Network,
    VisionSpec,
    builder,
    decoder_modules,
    decoder_spec,
    stacked,
    text_settings,
)
from deixis.runtime.inputs.layout import PromptLayout
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.sampling import SamplingRule

EVA = "eva_vit_g.pth"
_EVA_WIDTH, _EVA_LAYERS, _HEAD_SIZE, _MERGE = 1408, 39, 88, 4
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_VISION_LAYER = {
    "norm1": "layer_norm1",
    "qkv": "self_attn.qkv",
    "o": "self_attn.projection",
    "norm2": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}
_ORIGINAL: KeyMap = (
    (r"^vision\.post_layernorm", "ln_vision"),
    (r"^vision\.", "visual_encoder."),
    (r"embeddings\.class_embedding", "cls_token"),
    (r"embeddings\.position_embedding", "pos_embed"),
    (r"embeddings\.patch_embedding", "patch_embed.proj"),
    (r"\.encoder\.layers\.", ".blocks."),
    (r"layer_norm", "norm"),
    (r"self_attn\.qkv", "attn.qkv"),
    (r"self_attn\.projection", "attn.proj"),
)


class Vlm4Hoi(nn.Module):
    """transformers has no class for it. BLIP-2's tower is the same network as EVA with `ln_vision`."""

    def __init__(self, vision: Callable[[], Any], llama: Callable[[], Any]) -> None:
        super().__init__()
        self.vision, self.llama_model = vision(), llama()
        self.vision.post_layernorm.eps = 1e-5
        widths = (each.config.hidden_size for each in (self.vision, self.llama_model))
        self.llama_proj = nn.Linear(_MERGE * next(widths), next(widths))

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        patches = self.vision(pixels[None], return_dict=True).last_hidden_state[0, 1:]
        return self.llama_proj(patches.reshape(-1, self.llama_proj.in_features))

    def get_input_embeddings(self) -> Any:
        return self.llama_model.get_input_embeddings()

    def forward(self, **inputs: Any) -> Any:
        return self.llama_model(**inputs)


def gather(path: Path) -> Checkpoint | None:
    """The three inputs, from their folder or from the path of the one that was trained."""
    named = path.suffix == ".pth" and path.is_file() and path.name != EVA
    folder = path.parent if named else path
    trained = [path] if named else sorted(folder.glob("checkpoint*.pth"))
    if not (named or (folder / EVA).exists() or (trained and not (folder / "config.json").exists())):
        return None
    configs = (*folder.glob("config.json"), *folder.glob("*/config.json"))
    llamas = [each.parent for each in configs if read_json(each).get("model_type") == "llama"]
    for what, found in (("checkpoint_*.pth", trained), (EVA, list(folder.glob(EVA))), ("Llama 2", llamas)):
        if len(found) != 1:
            held = some(each.name for each in found) or "none"
            raise InputError(
                f"VLM4HOI needs one {what} in {folder}, and there is: {held}. That folder holds "
                f"checkpoint_55.pth, {EVA} and the folder of Llama-2-7b-chat-hf, or links to them."
            )
    llama = find_checkpoint(llamas[0])
    config = llama.config | {"model_type": "vlm4hoi"}
    return replace(llama, name=folder.resolve().name, config=config, companions=(trained[0], folder / EVA))


def network(checkpoint: Checkpoint, hint: Hint) -> Network:
    tower, llama = _tower(checkpoint), LlamaConfig(**text_settings(checkpoint.config))
    decoder = decoder_spec(llama)
    return Network(
        family="vlm4hoi",
        build=partial(Vlm4Hoi, builder(Blip2VisionModel, tower), builder(LlamaForCausalLM, llama)),
        modules={
            "vision.patch": "vision.embeddings.patch_embedding",
            **stacked("vision", "vision.encoder.layers", tower.num_hidden_layers, _VISION_LAYER),
            "vision.norm": "vision.post_layernorm",
            "projector": "llama_proj",
            **decoder_modules("llama_model.model", decoder, "llama_model.lm_head"),
        },
        tensors={
            "vision.cls": "vision.embeddings.class_embedding",
            "vision.position.weight": "vision.embeddings.position_embedding",
        },
        key_maps=[SAME, _ORIGINAL],
        tied=checkpoint.config.get("tie_word_embeddings", False),
        encode=Vlm4Hoi.encode,
        vision=VisionSpec(
            layers=tower.num_hidden_layers,
            width=tower.hidden_size,
            heads=tower.num_attention_heads,
            patch=tower.patch_size,
            grid=tower.image_size // tower.patch_size,
            merge=(1, _MERGE),
            eps=tower.layer_norm_eps,
            final_eps=1e-5,
            gelu="exact",
        ),
        decoder=decoder,
        sampling=hint.settle(SamplingRule, frames=1, spacing="centres"),
        notes=(),
    )


def describe(checkpoint: Checkpoint, hint: Hint) -> Architecture:
    found, (before, after) = network(checkpoint, hint), hint.around_frames
    system = "<<SYS>>\n{system}\n<</SYS>>\n\n" if hint.system else ""
    opening, closing = f"<s>[INST] {system}{before}", f" {after}" * bool(after)
    prompt = hint.settle(
        PromptLayout,
        opening=opening,
        frame_open=hint.label("") + "<Img>",
        frame_close="</Img>",
        closing=f"{closing}  [/INST]",
        follow_up="{answer}</s><s>[INST] {question} [/INST]",
        answer_prefix="",
        answer_letter="{letter}",
        stop_ids=token_ids(checkpoint, ["<s>", "</s>"])[1:],
        box_scale=100,
        official={"opening": f"<s>{opening}", "closing": f"{closing} [/INST]"},
    )
    size = found.vision.grid * found.vision.patch
    pixels = hint.settle(PixelRule, size=size, filter="bicubic", mean=_MEAN, std=_STD)
    return found.completed(prompt, pixels)


def weights(checkpoint: Checkpoint) -> Weights:
    """Under the names of upstream's one module. Its trainer saves only what it trained."""
    (trained, settings), llama, tower = _trained(checkpoint), checkpoint.weights(), _tower(checkpoint)
    tuned, lora = split_lora(trained)
    tensors = {f"llama_model.{name}": each for name, each in llama.tensors.items()}
    for name, each in read_tensors(checkpoint.companions[1:]).items():
        block = re.match(r"blocks\.(\d+)\.", name)
        if not re.match(r"(norm|fc_norm|head)\.", name) and not (block and int(block[1]) >= _EVA_LAYERS):
            tensors[f"visual_encoder.{name}"] = each
    width = (tower.hidden_size,)
    for name, fill in (("ln_vision.weight", torch.ones), ("ln_vision.bias", torch.zeros)):
        tensors[name] = Stored(name, width, partial(fill, width))  # Frozen as it was made, and in no file.
    tensors |= {name: each for name, each in tuned.items() if not name.endswith("inv_freq")}
    for number in range(tower.num_hidden_layers):
        _join_biases(tensors, f"visual_encoder.blocks.{number}.attn", checkpoint)
    if table := tensors.get(name := "visual_encoder.pos_embed"):
        grid = tower.image_size // tower.patch_size
        tensors[name] = Stored(table.name, (1, grid**2 + 1, table.shape[-1]), partial(_resized, table, grid))
    paths, rank = [*llama.paths, *checkpoint.companions], settings.get("lora_r", 64)
    if not rank:
        return Weights(tensors | lora, paths)
    targets = LoraSettings(
        r=rank, lora_alpha=settings.get("lora_alpha", 16), target_modules=["q_proj", "v_proj"]
    )
    return Weights(tensors, paths, LoraFile(lora, targets))


def _trained(checkpoint: Checkpoint) -> tuple[Tensors, dict[str, Any]]:
    """Its tensors, and the settings of the model that the trainer saved with them."""
    saved = read_pickle(path := checkpoint.companions[0])
    if not isinstance(saved, dict) or "model" not in saved:
        raise InputError(f"{path} has no 'model' entry, so VLM4HOI's trainer didn't write it.")
    return unwrapped(as_tensors(saved["model"], path)), (saved.get("config") or {}).get("model", {})


def _tower(checkpoint: Checkpoint) -> Any:
    """EVA's file has no config, so its sizes are read from its tensors."""
    tensors, needed = read_tensors(checkpoint.companions[1:]), ("patch_embed.proj", "blocks.0.mlp.fc1")
    if missing := {f"{name}.weight" for name in needed} - tensors.keys():
        raise InputError(f"{checkpoint.companions[1]} lacks {some(missing)}. Download it again.")
    (width, *_, patch), (inner, *_) = (tensors[f"{name}.weight"].shape for name in needed)
    blocks = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    return Blip2VisionConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=_EVA_LAYERS if width == _EVA_WIDTH else min(blocks, _EVA_LAYERS),
        num_attention_heads=width // _HEAD_SIZE,
        image_size=_trained(checkpoint)[1].get("image_size", 448),
        patch_size=patch,
        hidden_act="gelu",
        layer_norm_eps=1e-6,
        qkv_bias=True,
    )


def _join_biases(tensors: Tensors, layer: str, checkpoint: Checkpoint) -> None:
    """EVA stores a bias for the queries and one for the values. The keys have none."""
    if missing := {f"{layer}.{part}_bias" for part in "qv"} - tensors.keys():
        names = some(name.partition(".")[2] for name in missing)
        raise InputError(f"{checkpoint.companions[1]} lacks {names}. Download it again.")
    q, v = (tensors.pop(f"{layer}.{part}_bias") for part in "qv")
    tensors[f"{layer}.qkv.bias"] = Stored(
        q.name, (2 * q.shape[0] + v.shape[0],), lambda: torch.cat([q.read(), torch.zeros(q.shape), v.read()])
    )


def _resized(table: Stored, grid: int) -> torch.Tensor:
    cls, patches = table.read().tensor_split([1], 1)
    side = math.isqrt(patches.shape[1])
    square = patches.mT.unflatten(2, (side, side))
    square = nn.functional.interpolate(square, (grid, grid), mode="bicubic", align_corners=False)
    return torch.cat([cls, square.flatten(2).mT], 1)
