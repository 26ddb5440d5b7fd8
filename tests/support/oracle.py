"""The answer as transformers' own processor and model give it, with PEFT. No deixis code is used."""

from dataclasses import dataclass

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoProcessor, SmolVLMForConditionalGeneration
from transformers.video_utils import VideoMetadata

_BORDER = "<fake_token_around_image>"
_HAND = "<|reserved_special_token_0|>"


@dataclass
class Inputs:
    ids: torch.Tensor
    pixels: torch.Tensor
    joints: list


class Oracle:
    def __init__(self, checkpoint, adapter=None):
        self._logits = {}
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        self.model = SmolVLMForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32).eval()
        self.image_id, self.hand_id = self.processor.tokenizer.convert_tokens_to_ids(["<image>", _HAND])
        if adapter is not None:
            self.weights = load_file(adapter / "keypoint_adapter.safetensors")
            if (adapter / "adapter_config.json").exists():
                PeftModel.from_pretrained(self.model, adapter).eval()

    def inputs(self, pictures, times, duration, text, joints=None, first=False, suffix=""):
        """`joints` has an entry for each picture: 21 × 3, or None."""
        video = {"type": "video"}
        words = {"type": "text", "text": text + "\n" * first}
        message = {"role": "user", "content": [words, video] if first else [video, words]}
        prompt = self.processor.apply_chat_template([message], add_generation_prompt=True) + suffix
        stamps = [round(time * 1000) for time in times]
        metadata = VideoMetadata(len(pictures), fps=1000, duration=duration, frames_indices=stamps)
        made = self.processor(
            text=prompt,
            videos=[[np.stack(pictures)]],
            video_metadata=[metadata],
            do_sample_frames=False,
            return_tensors="pt",
        )
        ids, joints = made["input_ids"], joints or []
        if any(each is not None for each in joints):
            tokenizer, end = self.processor.tokenizer, "<image>" + _BORDER
            *frames, tail = tokenizer.decode(ids[0]).split(end)
            labels = [f"\nKeypoint-{n}: {_HAND}" * (each is not None) for n, each in enumerate(joints, 1)]
            whole = "".join(frame + end + label for frame, label in zip(frames, labels, strict=True)) + tail
            ids = tokenizer(whole, return_tensors="pt")["input_ids"]
        return Inputs(ids, made["pixel_values"], [each for each in joints if each is not None])

    def marked_ids(self, inputs):
        """With -1 for a visual token and -2 for a hand token."""
        return [{self.image_id: -1, self.hand_id: -2}.get(each, each) for each in inputs.ids[0].tolist()]

    def logits(self, inputs):
        key = hash(tuple(np.asarray(each).tobytes() for each in vars(inputs).values()))
        if key not in self._logits:
            self._logits[key] = self._forward(inputs)
        return self._logits[key]

    @torch.inference_mode()
    def _forward(self, inputs):
        def place_hands(_, __, rows):
            if inputs.joints:
                rows[inputs.ids == self.hand_id] = torch.stack(
                    [hand_token(self.weights, j) for j in inputs.joints]
                )

        with self.model.get_input_embeddings().register_forward_hook(place_hands):
            result = self.model(input_ids=inputs.ids, pixel_values=inputs.pixels, logits_to_keep=1)
        return result.logits[0, -1].numpy()


def hand_token(w, joints):
    """Equation 1 of the paper."""
    flat = torch.tensor(np.asarray(joints), dtype=torch.float32).flatten()
    normed = functional.layer_norm(flat, (63,), w["norm.weight"], w["norm.bias"])
    return w["fc2.weight"] @ functional.gelu(w["fc1.weight"] @ normed + w["fc1.bias"]) + w["fc2.bias"]


def divergence(reference, logits):
    """KL in nats, by torch."""
    first, second = (torch.tensor(each).double().log_softmax(-1) for each in (reference, logits))
    return float(functional.kl_div(second, first, log_target=True, reduction="sum"))
