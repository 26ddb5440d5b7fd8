"""SmolVLM2: a SigLIP tower, a pixel shuffle with one projection, and a Llama."""

from typing import Any

import torch
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionEmbeddings

from deixis.errors import InputError
from deixis.models.checkpoint.files import read_json
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.key_map import SAME
from deixis.models.checkpoint.locate import Checkpoint, Weights
from deixis.models.checkpoint.tokenizer import token_ids
from deixis.models.families.architecture import (
    SIGLIP_LAYER,
    Architecture,
    Network,
    VisionSpec,
    builder,
    decoder_modules,
    decoder_spec,
    gelu_kind,
    stacked,
)
from deixis.runtime.inputs.layout import PromptLayout
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.sampling import SamplingRule

_TOWER = "model.vision_model"
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic")
_END, _BORDER, _WHOLE = "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"
_INTRO = "You are provided the following series of {count_words} frames from a {duration} [H:MM:SS] video.\n"


def network(checkpoint: Checkpoint, hint: Hint) -> Network:
    config = SmolVLMConfig.from_dict(checkpoint.config)
    tower, decoder = config.vision_config, decoder_spec(config.text_config)
    return Network(
        family="smolvlm",
        build=builder(SmolVLMForConditionalGeneration, config),
        modules={
            "vision.patch": f"{_TOWER}.embeddings.patch_embedding",
            **stacked("vision", f"{_TOWER}.encoder.layers", tower.num_hidden_layers, SIGLIP_LAYER),
            "vision.norm": f"{_TOWER}.post_layernorm",
            "projector": "model.connector.modality_projection.proj",
            **decoder_modules("model.text_model", decoder),
        },
        tensors={"vision.position.weight": f"{_TOWER}.embeddings.position_embedding.weight"},
        key_maps=[SAME],
        tied=config.tie_word_embeddings,
        encode=_encode,
        vision=VisionSpec(
            layers=tower.num_hidden_layers,
            width=tower.hidden_size,
            heads=tower.num_attention_heads,
            patch=tower.patch_size,
            grid=tower.image_size // tower.patch_size,
            merge=(config.scale_factor, config.scale_factor),
            eps=tower.layer_norm_eps,
            gelu=gelu_kind(tower.hidden_act),
            position_ids=_position_ids(tower),
        ),
        decoder=decoder,
        sampling=hint.settle(SamplingRule),
        notes=(),
    )


def describe(checkpoint: Checkpoint, hint: Hint) -> Architecture:
    size = SmolVLMConfig.from_dict(checkpoint.config).vision_config.image_size
    found, (pixels, notes) = network(checkpoint, hint), _pixels(checkpoint, hint, size)
    return found.completed(_prompt(checkpoint, hint), pixels, *notes)


def weights(checkpoint: Checkpoint) -> Weights:
    return checkpoint.weights()


def _encode(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    return model.get_image_features(pixels[None, None], return_dict=True).pooler_output[0]


def _prompt(checkpoint: Checkpoint, hint: Hint) -> PromptLayout:
    _, end, *_ = token_ids(checkpoint, ["<|im_start|>", _END, _BORDER, _WHOLE])
    system = f"System: {{system}}{_END}\n" if hint.system else ""
    before, after = hint.around_frames
    return hint.settle(
        PromptLayout,
        opening=f"<|im_start|>{system}User: {before}",
        intro=_INTRO,
        frame_open=hint.label("\nFrame from {timestamp}:") + _BORDER + _WHOLE,
        frame_close=_BORDER,
        closing=f"\n\n{after}{_END}\nAssistant:",
        follow_up=f" {{answer}}{_END}\nUser: {{question}}{_END}\nAssistant:",
        stop_ids=(end,),
    )


def _pixels(checkpoint: Checkpoint, hint: Hint, size: int) -> tuple[PixelRule, tuple[str, ...]]:
    """As transformers' video processor reads the checkpoint, since that is what a fine-tune saw."""
    nested, own = (checkpoint.folder / f"{name}processor_config.json" for name in ("", "video_pre"))
    settings = (read_json(nested).get("video_processor") if nested.exists() else None) or read_json(
        own if own.exists() else checkpoint.folder / "preprocessor_config.json"
    )
    square = settings.get("max_image_size", {}).get("longest_edge", 364)
    plain = all(settings.get(step, True) for step in ("do_resize", "do_rescale", "do_normalize"))
    if square != size or not plain or abs(settings.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise InputError(
            f"The processor config of {checkpoint.name} doesn't give the normalised {size}×{size} frames "
            "that its config.json asks for. Copy the processor config of the base model."
        )
    for_video = settings.get("video_sampling", {}).get("video_size", {}).get("longest_edge")
    edge = hint.longest_edge or settings.get("size", {}).get("longest_edge") or for_video or 1456
    notes: tuple[str, ...] = ()
    if hint.longest_edge is None and for_video not in (None, edge):
        notes = (
            f"The processor config gives two sizes for the first resize, {edge} and {for_video}. "
            f"Took {edge}, as transformers does; longest_edge in hint.json sets another.",
        )
    rule = {
        "size": size,
        "longest_edge": edge,
        "filter": dict(enumerate(_PILLOW_FILTERS)).get(settings.get("resample", 1)),
        "mean": settings.get("image_mean", (0.5, 0.5, 0.5)),
        "std": settings.get("image_std", (0.5, 0.5, 0.5)),
    }
    return hint.settle(PixelRule, **rule), notes


def _position_ids(tower: Any) -> tuple[int, ...]:
    """Read off the real module: its float bucketing doesn't count 0, 1, 2 … on every grid size."""
    module = SmolVLMVisionEmbeddings(tower).requires_grad_(False)
    grid = module.num_patches_per_side
    module.patch_embedding.bias.zero_()
    module.position_embedding.weight.copy_(torch.arange(grid * grid)[:, None])
    blank = torch.zeros(1, 3, tower.image_size, tower.image_size)
    return tuple(module(blank, torch.ones(1, grid, grid, dtype=torch.bool))[0, :, 0].long().tolist())
