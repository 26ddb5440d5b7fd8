"""Calibrated bundles beside rounding to nearest and the peers, on media that calibration has not seen.

`decoder` is the KL with the full-precision model's visual tokens, and `whole` with the bundle's own.
`share` is how much of a cold clip's linear arithmetic has inputs of 8 bits or fewer.
Rows are kept in the folder, so a run can be resumed.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import contest
import numpy as np
import torch
from contenders import read_tokens
from decoder_peers import run_peer, write_llm

from deixis.calib.recipe import (
    LIMITS,
    RECIPES,
    ROUNDS_INPUTS,
    STATIC_VISION,
    Recipe,
    ranked_recipe,
    recipe_of,
)
from deixis.calib.stats.store import keep, recall
from deixis.export.backends.onnx import writer as onnx_writer
from deixis.export.layer_plan import LayerPlan, PlanLayer
from deixis.export.pipeline import export
from deixis.models.families.architecture import Network
from deixis.models.reference.runner import ReferenceRunner, answerer_on
from deixis.models.source import DEMO_MODEL, Source
from deixis.runtime.bundle.manifest import Manifest
from deixis.runtime.generate.answerer import Answerer
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.prompt import Question, embed
from deixis.runtime.inputs.sampled_clip import sample_clip
from deixis.runtime.media.opening import open_clip
from deixis.runtime.model import load
from deixis.runtime.scores import kl
from support.compare import EVERYDAY

QUESTIONS = (
    *EVERYDAY,
    Question("Is it day or night?", ("day", "night")),
    Question("How many fingers are held out?", ("0", "1", "2", "5")),
    Question("Who might have filmed it?", ("a cook", "a tourist", "someone at home", "a robot")),
    Question("Write a caption."),
)
JETSON = {"device": "jetson-thor"}
UNCHECKED = LIMITS["int4"].model_copy(update={"logits_error": 10, "kl": 10})
"""Rounding to nearest and NVFP4 can be too poor for the self-check, and are still to be measured."""


def plain(*rules: tuple[str, str]) -> Recipe:
    return Recipe("plain", (*rules, ("decoder.*", "int4"), ("*", "int8")), UNCHECKED)


def unsmoothed(name: str, *more: Any, plan_layer: PlanLayer = onnx_writer.plan_layer) -> LayerPlan:
    """The rows that round to nearest have nothing else in the decoder."""
    plan = plan_layer(name, *more)
    return replace(plan, smooth=False) if name.startswith("decoder.") else plan


STATIC = recipe_of("static", (("decoder.*", "fp16"), *STATIC_VISION, ("*", "int8")))
# The settings of the export, whether it is calibrated, and whether the whole is measured or its decoder.
SEEDED = {
    "int4": ({"precision": "int4"}, True, True),
    "w8a8": (JETSON | {"precision": "w8a8"}, True, True),
    "w8a8, no exemptions": (JETSON | {"recipe": replace(RECIPES["w8a8"], exempt_share=0)}, True, True),
}
OURS = {
    **{
        f"{name}, rotation {seed}": (settings | {"rotation": seed}, *rest)
        for seed in (0, 1, 2, "off")
        for name, (settings, *rest) in SEEDED.items()
    },
    "int8, uncalibrated": ({}, False, True),
    "int4, uncalibrated": ({"precision": "int4"}, False, True),
    "plain rounding": ({"recipe": plain()}, False, False),
    "GGUF Q4_K_M": ({"backend": "gguf", "precision": "int4"}, False, False),
    **{f"{bits} bits": ({"recipe": ranked_recipe("auto", bits)}, True, False) for bits in (4.5, 5.1, 6.1)},
    "GGUF int4": ({"backend": "gguf", "precision": "int4"}, True, False),
    "TensorRT static vision": (JETSON | {"recipe": STATIC}, True, True),
    "TensorRT fp8, uncalibrated": (JETSON | {"precision": "fp8"}, False, False),
    **{
        f"TensorRT {precision}": (JETSON | {"precision": precision}, True, False)
        for precision in ("int8", "fp8", "int4")
    },
    "TensorRT nvfp4": (JETSON | {"recipe": replace(RECIPES["nvfp4"], limits=UNCHECKED)}, True, False),
}
GENAI = {"genai int4": "int4", "genai int4, k_quant_last": "int4:k_quant_last"}


def prompts(model: Answerer, clips: list[Path]) -> list[list[np.ndarray]]:
    """Each clip at 2 frames, and the first long enough at the model's own number too."""
    full, gate, groups = model.sampling.frames, Gate(0.5), []
    long = next(clip for clip in clips if open_clip(clip).expected_frames >= full)
    for clip, frames in [*((clip, 2) for clip in clips), (long, full)]:
        sampled = sample_clip(open_clip(clip), model.sampling.with_frames(frames), model.pixels, None)
        tokens = read_tokens(model, model.encode(sampled, gate))
        groups.append([embed(model.prompt(sampled, q, gate), model.runner.table, *tokens) for q in QUESTIONS])
    return groups


def logits_of(model: Answerer, groups: list[list[np.ndarray]]) -> np.ndarray:
    return np.concatenate(
        [contest.run(contest.OnRows(model.runner), each, timed=False)[0] for each in groups]
    )


def narrow_share(network: Network, manifest: Manifest, tokens: int) -> float:
    """Of a whole clip of `tokens`. The patch embedding and the Hadamard matrices count against it."""
    spec, frames = network.vision, manifest.sampling.frames
    rows = {"vision": frames * spec.patches, "projector": frames * spec.tokens, "decoder": tokens}
    narrow, wide = 0, rows["vision"] * math.prod(network.matrix("vision.patch"))
    for name, precision in manifest.layers.items():
        count = 1 if name == "decoder.head" else rows[name.partition(".")[0]]
        outputs, inputs = network.matrix(name)
        if precision in ROUNDS_INPUTS:
            narrow += count * outputs * inputs
        else:
            wide += count * outputs * inputs
        if block := re.search(r"Hadamard of (\d+)", manifest.recipe[name]):
            wide += count * inputs * int(block[1])
    return narrow / (narrow + wide)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calib", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--peers", type=Path, default=Path("build/peers"))
    parser.add_argument("--rows", nargs="+", default=[*OURS, *GENAI])
    args = parser.parse_args()
    folder, clips, source = args.folder, sorted(args.held_out.iterdir()), Source(args.model)
    if (saved := recall(folder / "reference.npz")) is None:
        reference = answerer_on(ReferenceRunner(source, torch.device("cpu")), source)
        groups = prompts(reference, clips)
        saved = {f"{g}.{n}": rows for g, each in enumerate(groups) for n, rows in enumerate(each)}
        keep(folder / "reference.npz", saved := saved | {"logits": logits_of(reference, groups)})
        del reference
    groups = [[saved[f"{g}.{n}"] for n in range(len(QUESTIONS))] for g in range(len(clips) + 1)]
    expected, network = saved["logits"], source.architecture
    weights = sum(math.prod(network.matrix(n)) for n in network.linears if n.startswith("decoder."))
    llm: Callable[[], None] = cache(lambda: write_llm(args.model, groups, folder / "llm"))

    def scores(logits: np.ndarray) -> dict[str, float]:
        same = int((logits.argmax(1) == expected.argmax(1)).sum())
        long = slice(-len(QUESTIONS), None)
        return {"kl": kl(expected, logits), "kl_long": kl(expected[long], logits[long]), "same": same}

    def measure(name: str) -> dict[str, object]:
        if name in GENAI:
            llm()
            logits, figures = run_peer(args.peers, "genai", GENAI[name], folder / "llm")
            return {"bits": 8 * figures["weights"] / weights, "decoder": scores(logits)}
        settings, calibrated, whole = OURS[name]
        calib = args.calib if calibrated else None
        with patch.object(onnx_writer, "plan_layer", unsmoothed) if "plain" in name else nullcontext():
            made = export(args.model, folder / "bundle", calib=calib, hands="none", **settings)
        model = load(made.bundle.folder, provider="cpu")
        row = {"MB": made.bundle.bytes / 1e6, "bits": made.bits_per_weight["decoder"]}
        row["share"] = narrow_share(network, model.manifest, len(groups[-1][0]))
        if whole:
            return row | {"whole": scores(logits_of(model, prompts(model, clips)))}
        turn = model.manifest.rotation.apply if model.manifest.rotation else np.asarray
        return row | {"decoder": scores(logits_of(model, [list(map(turn, each)) for each in groups]))}

    print(f"{args.model}: {len(expected)} questions about {len(clips)} clips and photos. All measured.")
    for name in args.rows:
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(measure(name)))
        print(
            name,
            json.loads(path.read_text(), parse_float=lambda text: float(f"{float(text):.3g}")),
            flush=True,
        )


if __name__ == "__main__":
    main()
