"""LLaVA-OneVision on video: a SigLIP, an MLP, pooling with newline tokens, and a Qwen2."""

from functools import partial
from typing import Any, get_args

import torch
from torch.nn import functional
from transformers import LlavaOnevisionConfig, LlavaOnevisionForConditionalGeneration

from deixis.errors import InputError
from deixis.models.checkpoint.files import read_json
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.key_map import LLAVA_ON_DISK, SAME, KeyMap
from deixis.models.checkpoint.locate import Checkpoint, Weights
from deixis.models.families.architecture import (
    SIGLIP_LAYER,
    Architecture,
    Network,
    Newline,
    Pooling,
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

ORIGINAL_CLASS = "LlavaQwenForCausalLM"
_TOWER, _PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_NESTED: KeyMap = ((r"vision_tower\.", "vision_tower.vision_model."),)
"""transformers 4 wraps the tower once more."""
_ORIGINAL: KeyMap = (
    (r"vision_tower\.", "vision_tower.vision_tower.vision_model."),
    (r"multi_modal_projector\.linear_1", "mm_projector.0"),
    (r"multi_modal_projector\.linear_2", "mm_projector.2"),
    (r"language_model\.", ""),
)
_SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_UNSUPPORTED = ("add_faster_video", "add_time_instruction", "mm_resampler_type", "mm_use_im_start_end")


def network(checkpoint: Checkpoint, hint: Hint) -> Network:
    config = _config(checkpoint)
    tower, decoder = config.vision_config, decoder_spec(config.text_config)
    if (tower.model_type, config.vision_feature_select_strategy) != ("siglip_vision_model", "full"):
        raise ValueError("the vision tower must be a SigLIP, with vision_feature_select_strategy full")
    pooling, newline, notes = _video_settings(checkpoint, hint)
    vision = VisionSpec(
        layers=layers_used(config.vision_feature_layer, tower.num_hidden_layers),
        width=tower.hidden_size,
        heads=tower.num_attention_heads,
        patch=tower.patch_size,
        grid=tower.image_size // tower.patch_size,
        merge=(1, 1),
        eps=tower.layer_norm_eps,
        gelu=gelu_kind(tower.hidden_act),
        projector_gelu=gelu_kind(config.projector_hidden_act),
        pooling=pooling,
        newline=newline,
    )
    return Network(
        family="onevision",
        build=builder(LlavaOnevisionForConditionalGeneration, config),
        modules={
            "vision.patch": f"{_TOWER}.embeddings.patch_embedding",
            **stacked("vision", f"{_TOWER}.encoder.layers", vision.layers, SIGLIP_LAYER),
            "projector.fc1": f"{_PROJECTOR}.linear_1",
            "projector.fc2": f"{_PROJECTOR}.linear_2",
            **decoder_modules("model.language_model", decoder),
        },
        tensors={
            "vision.position.weight": f"{_TOWER}.embeddings.position_embedding.weight",
            **({} if newline == "no_token" else {"newline": "model.image_newline"}),
        },
        key_maps=[SAME, _NESTED, LLAVA_ON_DISK, (*_NESTED, *LLAVA_ON_DISK), _ORIGINAL],
        tied=config.tie_word_embeddings,
        encode=partial(_encode, vision),
        vision=vision,
        decoder=decoder,
        sampling=hint.settle(SamplingRule),
        notes=notes,
    )


def describe(checkpoint: Checkpoint, hint: Hint) -> Architecture:
    found, size = network(checkpoint, hint), _config(checkpoint).vision_config.image_size
    pixels, notes = stretched_pixels(checkpoint, hint, size, (0.5,) * 3, (0.5,) * 3)
    prompt = chatml(
        checkpoint,
        hint,
        "You are a helpful assistant.",
        gap="\n",
        frame_open=hint.label(""),
        hand_close="\n",
        video_end=[found.decoder.vocabulary] * (found.vision.newline == "one_token"),
    )
    return found.completed(prompt, pixels, *notes)


def weights(checkpoint: Checkpoint) -> Weights:
    return checkpoint.weights()


def _config(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config
    if config["model_type"] == "llava_onevision":
        return LlavaOnevisionConfig.from_dict(config)
    if (projector := config.get("mm_projector_type", "linear")) != "mlp2x_gelu":
        raise ValueError(f"mm_projector_type is {projector}, and only mlp2x_gelu is supported")
    # The config names its tower and gives no sizes. That is a folder, or else the published SigLIP.
    name, tower = str(config["mm_vision_tower"]), dict(_SO400M)
    if (own := checkpoint.folder / name / "config.json").is_file():
        sizes = read_json(own)
        tower |= {key: value for key, value in sizes.get("vision_config", sizes).items() if key in tower}
    elif "siglip" not in name.lower():
        raise ValueError(f"the vision tower {name} is not a SigLIP")
    depth = {"num_hidden_layers": tower["num_hidden_layers"] - 1}  # type: ignore[operator]
    return LlavaOnevisionConfig(
        vision_config={"model_type": "siglip_vision_model", "vision_use_head": False, **tower, **depth},
        text_config={"model_type": "qwen2", **text_settings(config | {"rope_scaling": None})},
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    )


def _video_settings(checkpoint: Checkpoint, hint: Hint) -> tuple[Pooling, Newline, tuple[str, ...]]:
    """A LoRA's folder holds the config that it was trained with, and that one counts."""
    taken, notes = _read_video_settings(checkpoint.config), []
    if checkpoint.adapter is not None and (path := checkpoint.adapter / "config.json").exists():
        tuned = _read_video_settings(read_json(path))
        notes = [
            f"The model's config has {key} {taken[key]} and the adapter's {value}. Took the adapter's."
            for key, value in tuned.items()
            if value != taken[key] and getattr(hint, key) is None
        ]
        taken = tuned
    return hint.pooling or taken["pooling"], hint.newline or taken["newline"], tuple(notes)


def _read_video_settings(config: dict[str, Any]) -> dict[str, Any]:
    for key in filter(config.get, _UNSUPPORTED):
        raise InputError(f"config.json sets {key}, which LLaVA-OneVision doesn't use and deixis can't run.")
    pooling = config.get("mm_spatial_pool_mode", "bilinear")
    newline = config.get("mm_newline_position", "one_token")
    if pooling not in get_args(Pooling) or newline not in get_args(Newline):
        raise ValueError(f"mm_spatial_pool_mode {pooling} or mm_newline_position {newline} is unknown")
    merge = config.get("mm_patch_merge_type", "flat" if "mm_vision_tower" in config else "spatial_unpad")
    return {"pooling": pooling, "newline": newline if "unpad" in merge else "no_token"}


def _encode(spec: VisionSpec, model: Any, pixels: torch.Tensor) -> torch.Tensor:
    """transformers itself has only bilinear pooling, and one newline after the video."""
    inner, (rows, columns) = model.model, spec.cells
    states = inner.vision_tower(pixels[None], output_hidden_states=True, return_dict=True).hidden_states
    tokens = inner.multi_modal_projector(states[spec.layers])
    if spec.pooling == "bilinear":
        grid = inner.apply_pooling(tokens).reshape(rows, columns, -1)
    else:
        pool = functional.max_pool2d if spec.pooling == "max" else functional.avg_pool2d
        grid = pool(tokens[0].T.reshape(-1, spec.grid, spec.grid), 2).permute(1, 2, 0)
    if spec.newline in ("grid", "frame"):
        grid = grid if spec.newline == "grid" else grid.flatten(0, 1)[None]
        grid = torch.cat([grid, inner.image_newline.expand(len(grid), 1, -1)], 1)
    return grid.flatten(0, 1)
