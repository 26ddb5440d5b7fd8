"""The steps of `gpu_kit.py` that follow the build. None downloads anything."""

import argparse
import gc
import sys
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import transformers
from gpu_check import seconds
from shapes import write_random

from deixis.export.pipeline import export
from deixis.parity.gate import parity
from deixis.runtime.hands.gate import Gate
from deixis.runtime.hands.hand import Hand
from deixis.runtime.llama.library import built_for_gpu
from deixis.runtime.model import load
from deixis.runtime.prompt import Question
from deixis.runtime.shots import Footage, Shot
from support import clips, families, trained

REPORT = Path("gpu-check.md")
TARGET = 1.5


def report(line: str) -> None:
    print(line, flush=True)
    with REPORT.open("a", encoding="utf-8") as file:
        file.write(f"- {date.today()}: {line}\n")


def check_parity(provider: str) -> bool:
    with TemporaryDirectory() as scratch:
        model = families.make("internvl-hf", (folder := Path(scratch)) / "tiny").model
        adapter = trained.make_trained_adapter(folder, model)
        export(model, folder / "bundle", adapter=adapter, backend="gguf", hands="none")
        questions = trained.make_questions(folder / "questions", 900, seed=2, per_video=1)
        result = parity(folder / "bundle", questions, provider=provider)
    c = result.comparison
    report(
        f"The tiny trained model in Q8_0, on {result.provider}: {c.verdict}, {c.accuracy_bundle:.1f}% "
        f"against {c.accuracy_reference:.1f}% on {c.questions} questions, mean KL {c.kl_mean:.2g}."
    )
    return c.verdict == "pass"


def time_both(work: Path, provider: str, frames: int) -> None:
    """From resized frames to the first token's logits. Loading is not timed."""
    model, gate, rng = load(work / "bundle", provider=provider), Gate(0.5), np.random.default_rng(0)
    size, runs = model.pixels.size, 3 if provider == "cuda" else 1
    pictures = rng.integers(0, 256, (frames, size, size, 3), np.uint8)
    shots = (
        Shot(n, n, picture, Hand(0.9, clips.joints(n)), (size, size)) for n, picture in enumerate(pictures)
    )
    footage, question = Footage(tuple(shots), frames), Question("What is this?", ("a mug", "a pen"))
    ids, tokens = model.prompt(footage, question, gate), model.encode(footage, gate)
    asked = len(ids) - int(np.flatnonzero(ids < 0)[-1]) - 1

    def streamed() -> None:
        model.runner.truncate(len(ids) - asked)
        model.runner.append(model.table[ids[-asked:]])

    def cold() -> None:
        model.forget()
        model.logits(footage, question, gate)

    ours, warm, where, rule = (
        seconds(cold, runs),
        seconds(streamed, runs),
        model.runner.provider,
        model.pixels,
    )
    model.forget()
    model = None
    gc.collect()

    theirs = transformers.InternVLForConditionalGeneration.from_pretrained(
        work / "model", dtype=torch.bfloat16, use_kernels=False
    )
    theirs, visual = theirs.to(provider), theirs.config.image_token_id
    inputs = torch.from_numpy(np.where(ids == -1, visual, np.maximum(ids, 0)))[None].to(provider)

    @torch.inference_mode()
    def forward() -> None:
        pixels = torch.from_numpy(np.stack([rule.normalise(each) for each in pictures])).to(provider)
        theirs(input_ids=inputs, pixel_values=pixels, logits_to_keep=1).logits.cpu()

    baseline = seconds(forward, runs)
    card = torch.cuda.get_device_name() if provider == "cuda" else "the CPU, as a rehearsal"
    report(
        f"{len(tokens[0])} frames, {len(ids):,} tokens, F16 on {where}, on {card}: cold {ours:.2f} s, "
        f"streamed {warm:.3f} s; transformers in bf16 {baseline:.2f} s. Cold takes {ours / baseline:.2f} "
        f"times as long as transformers, and the aim is at most {TARGET}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["contract", "parity", "weights", "export", "time"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    work, provider = args.work, "cpu" if args.rehearse else "cuda"
    name, layers, frames = ("InternVL3-1B", 2, 2) if args.rehearse else ("InternVL3-8B", None, 32)
    if not args.rehearse and not built_for_gpu():
        raise SystemExit("This llama.cpp was not built for a GPU.")
    if args.step == "contract":
        status = pytest.main(["-q", str(Path(__file__).parents[1] / "tests" / "llama" / "test_runner.py")])
        report(f"The GGUF runner's tests {'FAILED' if status else 'passed'} with provider {provider}.")
        return status
    if args.step == "parity":
        return not check_parity(provider)
    model, adapter = write_random(name, work, layers)
    if args.step == "export":
        settings = {"backend": "gguf", "precision": "fp16", "hands": "none", "context": 300 * frames + 1024}
        export(model, work / "bundle", adapter=adapter, **settings)
    if args.step == "time":
        time_both(work, provider, frames)
    return 0


if __name__ == "__main__":
    sys.exit(main())
