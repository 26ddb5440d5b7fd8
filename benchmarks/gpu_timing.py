"""What `gpu_check.py` times, of a bundle and of transformers: the same frames, hands and questions.

A cold clip runs from resized frames on the host to the first token's logits on the host.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deixis.runtime.bundle.files import Bundle
from deixis.runtime.hands.gate import Gate
from deixis.runtime.hands.hand import JOINTS, Hand
from deixis.runtime.inputs.prompt import HAND, VISUAL, Ids, Question, Slot
from deixis.runtime.inputs.sampled_clip import SampledClip, SampledFrame
from deixis.runtime.model import Model

GATE, DECODED = Gate(0.5), 32
QUESTIONS = [Question("What is this" + " one" * n + "?", ("a mug", "a pen")) for n in range(9)]
"""Each has another length, since a library may prepare a kernel for each length that it meets."""


@dataclass
class Timing:
    """Medians, in seconds. `new_question` is for a length that was not asked before."""

    tokens: int
    cold: float
    vision: float
    new_question: float
    question: float
    token: float
    logits: np.ndarray = field(repr=False)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median(work: Callable[[], object], runs: int = 5) -> float:
    """After one run to warm up."""
    return statistics.median([seconds(work) for _ in range(runs + 1)][1:])


def random_clip(bundle: Bundle) -> SampledClip:
    """The bundle's own number of frames, each with a hand."""
    rng, frames = np.random.default_rng(0), bundle.manifest.sampling.frames
    height, width, _ = bundle.manifest.pixels.shape
    pictures = rng.integers(0, 256, (frames, height, width, 3), np.uint8)
    hands = [Hand(0.9, joints) for joints in rng.normal(0, 0.05, (frames, JOINTS, 3)).astype(np.float32)]
    return SampledClip(
        tuple(SampledFrame(n, n, pictures[n], hands[n], (width, height)) for n in range(frames)), frames
    )


def prompts(bundle: Bundle) -> tuple[list[Ids], int]:
    """Each question's prompt, and the tokens up to the end of the last frame or hand."""
    frames, prompter = bundle.manifest.sampling.frames, bundle.prompter()
    slots = [Slot(time, bundle.manifest.hands.adapter) for time in range(frames)]
    built = [prompter.build(question, slots, frames) for question in QUESTIONS]
    return built, int(np.flatnonzero(built[0] < 0)[-1]) + 1


def _time(
    bundle: Bundle,
    cold: Callable[[], np.ndarray],
    vision: Callable[[], object],
    append: Callable[[int, list[int]], object],
) -> Timing:
    """`append` truncates the cache that `cold` left, adds ids, and brings the logits to the host."""
    (first, *others), shared = prompts(bundle)
    times = {"vision": median(vision), "cold": median(cold)}
    logits = cold()
    for name in ("new_question", "question"):
        times[name] = statistics.median(
            seconds(partial(append, shared, ids[shared:].tolist())) for ids in others
        )
    steps = [seconds(partial(append, len(others[-1]) + n, [int(first[-1])])) for n in range(DECODED)]
    return Timing(len(first), token=statistics.median(steps), logits=logits, **times)


def time_bundle(model: Model) -> Timing:
    sampled, runner = random_clip(model.bundle), model.runner

    def cold() -> np.ndarray:
        model.forget()
        return model.logits(sampled, QUESTIONS[0], GATE)

    def vision() -> None:
        model.forget()
        model.encode(sampled, GATE)
        runner.wait()

    def append(length: int, ids: list[int]) -> None:
        runner.truncate(length)
        runner.append(ids)

    return _time(model.bundle, cold, vision, append)


def time_transformers(checkpoint: str | Path, adapter: Path, bundle: Bundle, device: str) -> Timing:
    """In bf16, with the LoRA merged by PEFT, all frames in one batch, and pixels normalised on the GPU."""
    import torch
    import transformers
    from peft import PeftModel
    from safetensors.torch import load_file

    from support.oracle import hand_token

    # On a GPU, transformers would otherwise fetch kernels from the hub, and stop if it can't.
    settings = {"dtype": torch.bfloat16, "device_map": device, "use_kernels": False}
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, **settings)
    model = PeftModel.from_pretrained(model, adapter).merge_and_unload().eval()
    sampled, ids, rule = random_clip(bundle), prompts(bundle)[0][0], bundle.manifest.pixels
    pictures = torch.from_numpy(np.stack([sample.picture for sample in sampled.samples]))
    mean, std = (torch.tensor(each, device=device)[:, None, None] for each in (rule.mean, rule.std))
    weights = load_file(adapter / "keypoint_adapter.safetensors")
    hands = torch.stack([hand_token(weights, sample.hand.joints) for sample in sampled.samples]).to(
        device, model.dtype
    )
    places = torch.from_numpy(np.flatnonzero(ids == HAND)).to(device)
    inputs = torch.from_numpy(np.where(ids == VISUAL, model.config.image_token_id, np.maximum(ids, 0)))[None]
    state: dict[str, Any] = {}

    def pixels() -> torch.Tensor:
        values = ((pictures.to(device).permute(0, 3, 1, 2) / 255 - mean) / std).to(model.dtype)
        return values[None] if bundle.manifest.family == "smolvlm" else values

    def forward(**given: Any) -> np.ndarray:
        return model(**given, cache=state["cache"], logits_to_keep=1).logits[0, -1].float().cpu().numpy()

    def cold() -> np.ndarray:
        state["cache"] = transformers.DynamicCache()
        with model.get_input_embeddings().register_forward_hook(
            lambda _, __, rows: rows.index_copy_(1, places, hands[None])
        ):
            return forward(input_ids=inputs.to(device), pixel_values=pixels())

    def vision() -> None:
        model.model.get_image_features(pixel_values=pixels())
        torch.zeros(1, device=device).cpu()

    def append(length: int, ids: list[int]) -> None:
        if extra := state["cache"].get_seq_length() - length:
            state["cache"].crop(-extra)
        forward(input_ids=torch.tensor([ids], device=device))

    with torch.inference_mode():
        return _time(bundle, cold, vision, append)
