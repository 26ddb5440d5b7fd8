"""InternVL3 and 3.5: an InternViT-300M, a 2×2 pixel shuffle with an MLP, and a Qwen2.5 or a Qwen3."""

from dataclasses import replace
from typing import Any

import torch
from transformers import InternVLConfig, InternVLForConditionalGeneration

from deixis.errors import InputError
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.key_map import LLAVA_ON_DISK, SAME, KeyMap
from deixis.models.checkpoint.locate import Checkpoint, Weights
from deixis.models.checkpoint.lora import LoraFile, LoraSettings, split_lora
from deixis.models.checkpoint.tokenizer import token_ids
from deixis.models.families.architecture import (
    Architecture,
    Network,
    VisionSpec,
    builder,
    decoder_modules,
    decoder_spec,
    gelu_kind,
    layers_used,
    stacked,
    text_settings,
)
from deixis.models.families.chatml import chatml
from deixis.models.families.processors import stretched_pixels
from deixis.runtime.inputs.sampling import SamplingRule

SYSTEM = (
    "你是书生·万象，英文名是InternVL，"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TOWER, _PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_VISION_LAYER = {
    "norm1": "layernorm_before",
    **{name: f"attention.{name}_proj" for name in "qkv"},
    "o": "attention.projection_layer",
    "norm2": "layernorm_after",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}
_ORIGINAL: KeyMap = (
    *LLAVA_ON_DISK,
    (r"^vision_tower", "vision_model"),
    (r"cls_token", "class_embedding"),
    (r"position_embeddings", "position_embedding"),
    (r"patch_embeddings\.projection", "patch_embedding"),
    (r"encoder\.layer\.", "encoder.layers."),
    (r"attention\.[qkv]_proj", "attn.qkv"),
    (r"attention\.projection_layer", "attn.proj"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"lambda_", "ls"),
    (r"multi_modal_projector\.layer_norm", "mlp1.0"),
    (r"multi_modal_projector\.linear_1", "mlp1.1"),
    (r"multi_modal_projector\.linear_2", "mlp1.3"),
)
_LANGUAGE_MODELS = {"Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}
_NATIVE_LORA = {
    "use_backbone_lora": r"vision_model\..*\.(qkv|proj|fc1|fc2)",
    "use_llm_lora": r"language_model\..*_proj",
}


def network(checkpoint: Checkpoint, hint: Hint) -> Network:
    config = _config(checkpoint)
    tower, decoder = config.vision_config, decoder_spec(config.text_config)
    if tower.use_qk_norm or tower.norm_type != "layer_norm" or not tower.use_absolute_position_embeddings:
        raise InputError(f"{checkpoint.name} has the 6B vision tower. deixis exports InternVL up to 14B.")
    if config.vision_feature_select_strategy != "default":
        raise ValueError("vision_feature_select_strategy must be default")
    layers = layers_used(config.vision_feature_layer, tower.num_hidden_layers)
    normed = not tower.use_mean_pooling and config.vision_feature_layer == -1
    # transformers ties the head unless the top level says not to. With no word there, the LLM's counts.
    tied, notes = checkpoint.config.get("tie_word_embeddings", config.text_config.tie_word_embeddings), []
    if (tied := tied and not _is_original(checkpoint)) and not config.text_config.tie_word_embeddings:
        notes.append(
            "config.json ties the head to the embeddings and its language model doesn't. "
            "Took the stored head if there is one, and else the embeddings."
        )
    side = round(1 / config.downsample_ratio)
    return Network(
        family="internvl",
        build=builder(InternVLForConditionalGeneration, config),
        modules={
            "vision.patch": f"{_TOWER}.embeddings.patch_embeddings.projection",
            **stacked("vision", f"{_TOWER}.encoder.layer", layers, _VISION_LAYER),
            **({"vision.norm": f"{_TOWER}.layernorm"} if normed else {}),
            "projector.norm": f"{_PROJECTOR}.layer_norm",
            "projector.fc1": f"{_PROJECTOR}.linear_1",
            "projector.fc2": f"{_PROJECTOR}.linear_2",
            **decoder_modules("model.language_model", decoder),
        },
        tensors={
            "vision.cls": f"{_TOWER}.embeddings.cls_token",
            "vision.position.weight": f"{_TOWER}.embeddings.position_embeddings",
            **stacked(
                "vision", f"{_TOWER}.encoder.layer", layers, {"scale1": "lambda_1", "scale2": "lambda_2"}
            ),
        },
        key_maps=[SAME, LLAVA_ON_DISK, _ORIGINAL],
        tied=tied,
        encode=_encode,
        vision=VisionSpec(
            layers=layers,
            width=tower.hidden_size,
            heads=tower.num_attention_heads,
            patch=tower.patch_size[0],
            grid=tower.image_size[0] // tower.patch_size[0],
            merge=(side, side),
            eps=tower.layer_norm_eps,
            gelu=gelu_kind(tower.hidden_act),
            projector_gelu=gelu_kind(config.projector_hidden_act),
        ),
        decoder=decoder,
        sampling=hint.settle(SamplingRule, spacing="middles"),
        notes=tuple(notes),
    )


def describe(checkpoint: Checkpoint, hint: Hint) -> Architecture:
    found, config = network(checkpoint, hint), checkpoint.config
    pixels, notes = stretched_pixels(checkpoint, hint, found.vision.grid * found.vision.patch, _MEAN, _STD)
    if hint.system is None and config.get("system_message") not in (None, SYSTEM):
        notes += (
            "config.json has a system_message of its own, which InternVL's trainer doesn't read. "
            "Took the trainer's; system in hint.json sets another.",
        )
    if config.get("pad2square"):
        notes += ("config.json sets pad2square. Took the stretched frames that InternVL trains on.",)
    token_ids(checkpoint, ["<img>", "</img>"])
    prompt = chatml(
        checkpoint,
        hint,
        SYSTEM,
        frame_open=hint.label("Frame-{number}: ") + "<img>",
        frame_close="</img>\n",
        hand_open="Keypoint-{number}: ",
        hand_close="\n",
    )
    return found.completed(prompt, pixels, *notes)


def weights(checkpoint: Checkpoint) -> Weights:
    """InternVL's own trainer saves its LoRA unmerged, with only the ranks in config.json."""
    stored, config = checkpoint.weights(), checkpoint.config
    ranks = {layers: config[key] for key, layers in _NATIVE_LORA.items() if config.get(key)}
    if not ranks:
        return stored
    base, lora = split_lora(stored.tensors)
    if not lora:
        raise InputError(
            f"The config of {checkpoint.name} gives a LoRA rank, and its files lack every lora_A and lora_B. "
            f"If the LoRA is merged, set {' and '.join(_NATIVE_LORA)} to 0."
        )
    settings = LoraSettings(
        r=1,
        lora_alpha=2,
        rank_pattern=ranks,
        alpha_pattern={layers: 2 * rank for layers, rank in ranks.items()},
        target_modules="|".join(ranks),
    )
    return replace(stored, tensors=base, lora=LoraFile(lora, settings))


def _is_original(checkpoint: Checkpoint) -> bool:
    return checkpoint.config["model_type"] == "internvl_chat"


def _refuse_variants(checkpoint: Checkpoint) -> None:
    """They share InternVL3.5's name and config, and are other models."""
    config = checkpoint.config
    llm = config.get("llm_config") or config.get("text_config") or {}
    kind = f"{llm.get('model_type')} {llm.get('architectures')}".lower().replace("_", "")
    variants = {
        "Flash, which chooses how many tokens each frame gets": any(
            key.startswith("flash_") and "threshold" in key for key in config
        ),
        "GPT-OSS": "gptoss" in kind,
        "MoE, a mixture of experts": "moe" in kind,
    }
    for name in (name for name, found in variants.items() if found):
        raise InputError(
            f"{checkpoint.name} is InternVL3.5's variant {name}. Use a dense one, from 1B to 14B."
        )


def _config(checkpoint: Checkpoint) -> Any:
    _refuse_variants(checkpoint)
    config = checkpoint.config
    if not _is_original(checkpoint):
        return InternVLConfig.from_dict(config)
    tower, llm = config["vision_config"], config["llm_config"]
    size, named = tower["image_size"], llm["architectures"][0]
    for key, found, wanted in (
        ("the language model", named, named if named in _LANGUAGE_MODELS else " or ".join(_LANGUAGE_MODELS)),
        ("template", config.get("template"), "internvl2_5"),
        ("ps_version", config.get("ps_version", "v1"), "v2"),
        ("force_image_size", config.get("force_image_size") or size, size),
    ):
        if found != wanted:
            raise InputError(f"In {checkpoint.name}, {key} is {found}. deixis reads InternVL3's {wanted}.")
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    return InternVLConfig(
        vision_config={
            **{key: tower[key] for key in sizes},
            "image_size": size,
            "attention_bias": tower.get("qkv_bias", False),
            "use_qk_norm": tower.get("qk_normalization", True),
            "norm_type": tower.get("norm_type", "rms_norm"),
            "hidden_act": tower.get("hidden_act", "gelu"),
            "layer_norm_eps": tower.get("layer_norm_eps", 1e-6),
        },
        text_config={"model_type": _LANGUAGE_MODELS[named], **text_settings(llm)},
        downsample_ratio=config.get("downsample_ratio", 0.5),
        vision_feature_layer=config.get("select_layer", -1),
        tie_word_embeddings=False,
    )


def _encode(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    return model.get_image_features(pixels[None], return_dict=True).pooler_output[0]
