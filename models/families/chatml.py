"""The chat format of Qwen2, which all but SmolVLM2 and VLM4HOI share."""

from typing import Any

from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.locate import Checkpoint
from deixis.models.checkpoint.tokenizer import token_ids
from deixis.runtime.inputs.layout import PromptLayout


def chatml(checkpoint: Checkpoint, hint: Hint, system: str, gap: str = "", **frames: Any) -> PromptLayout:
    """`gap` follows the last frame. An empty `system` in hint.json leaves that turn out."""
    _, *stops = token_ids(checkpoint, ["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    turn = "<|im_start|>system\n{system}<|im_end|>\n" * bool(system if hint.system is None else hint.system)
    before, after = hint.around_frames
    return hint.settle(
        PromptLayout,
        system=system,
        opening=f"{turn}<|im_start|>user\n{before}",
        closing=f"{gap if after else ''}{after}<|im_end|>\n<|im_start|>assistant\n",
        follow_up="{answer}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n",
        instruction="\nAnswer with the option's letter from the given choices directly.",
        answer_prefix="",
        answer_letter="{letter}",
        stop_ids=stops,
        **frames,
    )
