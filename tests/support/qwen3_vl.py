"""A tiny random Qwen3-VL of transformers' own class, and what its own processor makes of a clip."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.video_utils import VideoMetadata

from support import vocabularies
from support.families import LLM, PROJECTIONS, tuned
from support.oracle import hand_token
from support.tiny import WIDTH, make_adapter, randomize
from support.vocabularies import HAND

_MARKS = START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
RESOLUTION = 96, 64


@dataclass
class Case:
    model: Path
    adapter: Path
    network: Any
    processor: Any

    def inputs(self, pictures, indices, fps, joints, text):
        """One picture is a photo. `joints` has 21 × 3 or None for each, whose token follows its pair."""
        photo, processor, tokenizer = len(pictures) == 1, self.processor, self.processor.tokenizer
        media = START + (IMAGE if photo else VIDEO) + END
        prompt = f"<|im_start|>user\n{media}{text}<|im_end|>\n<|im_start|>assistant\n"
        metadata = VideoMetadata(len(pictures), fps=fps, frames_indices=list(indices))
        video = {"videos": [np.stack(pictures)], "video_metadata": [metadata], "do_sample_frames": False}
        made = dict(
            processor(text=prompt, **{"images": pictures[0].copy()} if photo else video, return_tensors="pt")
        )
        *pairs, tail = tokenizer.decode(made["input_ids"][0]).split(END)
        labels = [f"Keypoint-{n}: {HAND}\n" * (each is not None) for n, each in enumerate(joints, 1)]
        whole = (
            "".join(pair + END + "".join(labels[2 * n : 2 * n + 2]) for n, pair in enumerate(pairs)) + tail
        )
        ids = tokenizer(whole, return_tensors="pt")["input_ids"]
        kinds = (ids == processor.image_token_id) + 2 * (ids == processor.video_token_id)
        return made | {"input_ids": ids, "mm_token_type_ids": kinds, "attention_mask": torch.ones_like(ids)}

    def marked_ids(self, inputs):
        marks = dict(
            zip(
                self.processor.tokenizer.convert_tokens_to_ids([IMAGE, VIDEO, HAND]),
                (-1, -1, -2),
                strict=True,
            )
        )
        return [marks.get(each, each) for each in inputs["input_ids"][0].tolist()]

    @torch.inference_mode()
    def logits(self, inputs, joints):
        weights, places = load_file(self.adapter / "keypoint_adapter.safetensors"), self.marked_ids(inputs)
        hands = [hand_token(weights, each) for each in joints if each is not None]

        def place_hands(_, __, rows):
            for at, token in zip(np.flatnonzero(np.array(places) == -2), hands, strict=True):
                rows[0, at] = token

        with self.network.get_input_embeddings().register_forward_hook(place_hands):
            return self.network(**inputs).logits[0, -1].numpy()


def make(folder, tower=None, resolution=RESOLUTION, **text):
    torch.manual_seed(0)
    tokenizer = vocabularies.qwen(*_MARKS)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {
        "rope_type": "default",
        "rope_theta": 1e3,
        "mrope_section": [12, 10, 10],
        "mrope_interleaved": True,
    }
    sizes = {"depth": 3, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "patch_size": 8}
    config = hf.Qwen3VLConfig(
        vision_config=sizes
        | {"out_hidden_size": WIDTH, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
        | (tower or {}),
        text_config=LLM | {"num_hidden_layers": 3, "head_dim": 64, "rope_parameters": rope} | text,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(list(_MARKS)), strict=True)),
    )
    model = randomize(hf.Qwen3VLForConditionalGeneration(config))
    model.save_pretrained(folder / "model")
    pixels = {"patch_size": 8, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels["size"] = {"shortest_edge": 256, "longest_edge": 2**24}  # So each clip keeps its own size.
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**pixels),
        tokenizer,
        hf.Qwen3VLVideoProcessor(**pixels, cap_pixels_per_frame=False),
    )
    processor.save_pretrained(folder / "model")
    adapter = make_adapter(folder / "adapter", hint={"resolution": resolution})
    tuned(model, r=4, lora_alpha=8, target_modules=[*PROJECTIONS, "qkv", "linear_fc2"]).save_pretrained(
        adapter
    )
    return Case(folder / "model", adapter, model, processor)
