"""Qwen3-VL: a ViT that takes frames in pairs, DeepStack, and a Qwen3 with positions in three dimensions."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from deixis.errors import InputError
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.key_map import SAME
from deixis.models.checkpoint.locate import Checkpoint, Weights
from deixis.models.checkpoint.tokenizer import token_ids
from deixis.models.families.architecture import (
    Architecture,
    Network,
    VisionSpec,
    builder,
    decoder_modules,
    decoder_spec,
    gelu_kind,
    stacked,
)
from deixis.models.families.chatml import chatml
from deixis.models.families.processors import stretched_pixels
from deixis.runtime.inputs.sampling import SamplingRule

_RESOLUTION = 448, 448
_HALVES = 0.5, 0.5, 0.5
_EPS = 1e-6
_TOWER = "model.visual"
_START, _END = "<|vision_start|>", "<|vision_end|>"
_VISION_LAYER = {
    **{"norm1": "norm1", "qkv": "attn.qkv", "o": "attn.proj"},
    **{"norm2": "norm2", "fc1": "mlp.linear_fc1", "fc2": "mlp.linear_fc2"},
}
_MERGER = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


def network(checkpoint: Checkpoint, hint: Hint) -> Network:
    config = Qwen3VLConfig.from_dict(checkpoint.config)
    vision, text = _vision_spec(config.vision_config, hint), config.text_config
    sections = tuple(text.rope_parameters.get("mrope_section", (24, 20, 20)))
    decoder, taps = replace(decoder_spec(text), rope_sections=sections), len(vision.deepstack)
    if taps >= decoder.layers or list(vision.deepstack) != [
        n for n in range(vision.layers) if n in vision.deepstack
    ]:
        raise ValueError(
            "deepstack_visual_indexes must name layers of the tower in order, and fewer than the decoder has"
        )
    return Network(
        family="qwen3_vl",
        build=builder(Qwen3VLForConditionalGeneration, config),
        modules={
            "vision.patch": f"{_TOWER}.patch_embed.proj",
            **stacked("vision", f"{_TOWER}.blocks", vision.layers, _VISION_LAYER),
            "vision.norm": f"{_TOWER}.merger.norm",
            **{f"projector.{part}": f"{_TOWER}.merger.{_MERGER[part]}" for part in ("fc1", "fc2")},
            **stacked("projector", f"{_TOWER}.deepstack_merger_list", taps, _MERGER),
            **decoder_modules("model.language_model", decoder),
        },
        tensors={"vision.position.weight": f"{_TOWER}.pos_embed.weight"},
        key_maps=[SAME],
        tied=bool(config.tie_word_embeddings or checkpoint.text_config.get("tie_word_embeddings")),
        encode=partial(_encode, vision),
        decode=_decode,
        vision=vision,
        decoder=decoder,
        sampling=hint.settle(SamplingRule, spacing="rounded"),
        notes=(),
    )


def describe(checkpoint: Checkpoint, hint: Hint) -> Architecture:
    found, (width, height) = network(checkpoint, hint), hint.resolution or _RESOLUTION
    pixels, notes = stretched_pixels(checkpoint, hint, width, _HALVES, _HALVES, height=height, group=2)
    if hint.resolution is None:
        notes += (
            f"Qwen3-VL's processor follows each clip's size, and a bundle has one. Took {width}×{height}; "
            "resolution in hint.json sets another.",
        )
    token_ids(checkpoint, [_START, _END])
    prompt = chatml(
        checkpoint,
        hint,
        "",
        frame_open=hint.label("<{seconds} seconds>") + _START,
        photo_open=_START,
        frame_close=_END,
        hand_open="Keypoint-{number}: ",
        hand_close="\n",
    )
    return found.completed(prompt, pixels, *notes)


def weights(checkpoint: Checkpoint) -> Weights:
    return checkpoint.weights()


def _vision_spec(tower: Any, hint: Hint) -> VisionSpec:
    (width, height), step = hint.resolution or _RESOLUTION, tower.patch_size * tower.spatial_merge_size
    if tower.temporal_patch_size != 2:
        raise ValueError("temporal_patch_size must be 2")
    if width % step or height % step:
        raise InputError(
            f"Both sides of resolution in hint.json must be multiples of {step}, not {width}×{height}."
        )
    return VisionSpec(
        layers=tower.depth,
        width=tower.hidden_size,
        heads=tower.num_heads,
        patch=tower.patch_size,
        grid=width // tower.patch_size,
        rows=height // tower.patch_size,
        merge=(tower.spatial_merge_size, tower.spatial_merge_size),
        eps=_EPS,
        gelu=gelu_kind(tower.hidden_act),
        projector_eps=_EPS,
        group=2,
        rope_theta=tower.rope_parameters["rope_theta"],
        deepstack=tuple(tower.deepstack_visual_indexes),
    )


def _encode(spec: VisionSpec, model: Any, pixels: torch.Tensor) -> torch.Tensor:
    """The patches that will be merged go in one after another, each as channels × frames × pixels."""
    (rows, columns), side = spec.cells, spec.merge[0]
    cut = pixels.reshape(2, 3, rows, side, spec.patch, columns, side, spec.patch)
    patches = cut.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(spec.patches, -1)
    found = model.get_video_features(
        patches, torch.tensor([[1, *spec.sides]], device=pixels.device), return_dict=True
    )
    return torch.cat([each[0] for each in (found.pooler_output, *found.deepstack_features)], 1)


def _decode(model: Any, rows: torch.Tensor, positions: torch.Tensor, keep: Any, **more: Any) -> torch.Tensor:
    """Only the language model takes DeepStack's features as they are. They are zeros where no frame is."""
    stream, *deep = rows.split(model.config.text_config.hidden_size, 1)
    hidden = model.model.language_model(
        inputs_embeds=stream[None],
        position_ids=positions.T[:, None],
        visual_pos_masks=rows.new_ones(1, len(rows), dtype=torch.bool),
        deepstack_visual_embeds=deep,
        **more,
    ).last_hidden_state[0]
    return model.lm_head(hidden[-keep:] if isinstance(keep, int) else hidden[keep])
