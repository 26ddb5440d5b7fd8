"""Fit the planner's efficiencies, and judge its estimates of speed on figures that the fit didn't see.

With no argument, the figures are those that NVIDIA publishes for TensorRT Edge-LLM 0.10 with Qwen3-VL at
batch 1: a prefill of 2,048 tokens, decoding after as many, and a picture of about 262 tokens. With bundles of
one model, they are this machine's own times on its CPU.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from deixis.devices.profile import read_device
from deixis.devices.speed import CPU, GPU, QUESTION_TOKENS, THOR, Efficiency, Kernel, Roofline, Shapes, Stack
from deixis.export.backends.registry import find_backend
from deixis.export.cpu_rates import with_measured_rates
from deixis.export.planning import read_network
from deixis.export.workload import Deployment, context_for
from deixis.runtime.model import load

PROMPT = 2048
DECODERS = {"2B": (28, 2048, 6144, 16), "4B": (36, 2560, 9728, 32), "8B": (36, 4096, 12288, 32)}
"""Layers, width, the MLP's width and heads. Each has 8 KV heads of size 128, and 151,936 tokens."""
TOWERS = {"2B": (24, 1024, 4096), "4B": (24, 1024, 4096), "8B": (27, 1152, 4304)}
FORMATS = {"INT4": (Kernel("fp16", unpacks=True), 4.125), "NVFP4": (Kernel("fp4"), 4.5)}
PUBLISHED = [  # Prefill and decoding in tokens a second, and the picture in milliseconds.
    ("jetson-thor", "8B", "NVFP4", 19605, 44.4, None),
    ("jetson-thor", "8B", "INT4", 3093, 46.2, None),
    ("jetson-agx-orin", "2B", "INT4", 6863, 88.7, None),
    ("jetson-agx-orin", "8B", "INT4", 1476, 30.6, 53),
    ("jetson-orin-nx", "8B", "INT4", 659, 17.4, 111),
    ("jetson-orin-nano", "2B", "INT4", 2014, 32.3, 141),
    ("jetson-thor", "2B", "NVFP4", 73083, 136.0, None),
    ("jetson-thor", "2B", "INT4", 14092, 135.3, None),
    ("jetson-thor", "4B", "NVFP4", 32916, 72.9, None),
    ("jetson-thor", "4B", "INT4", 5620, 76.3, None),
    ("jetson-agx-orin", "4B", "INT4", 2703, 50.8, None),
    ("jetson-orin-nx", "2B", "INT4", 2694, 52.6, None),
    ("jetson-orin-nx", "4B", "INT4", 1176, 29.4, None),
]


@dataclass(frozen=True)
class Figure:
    """`estimate` gives its seconds from the fitted numbers."""

    row: str
    what: str
    seconds: float
    estimate: Callable[[np.ndarray], float]


def qwen3_vl(size: str, weights: str) -> Shapes:
    (layers, width, wide, heads), (kernel, bits) = DECODERS[size], FORMATS[weights]
    count = layers * width * (3 * wide + 2 * 128 * (heads + 8))
    decoder = Stack({kernel: count}, count * bits / 8, layers, 128 * heads, "fp16")
    depth, across, inner = TOWERS[size]
    seeing = depth * across * (4 * across + 2 * inner)
    vision = Stack({Kernel("fp16"): seeing}, 2 * seeing, depth, across, "fp16")
    return Shapes(vision, 4 * 262, decoder, 151936 * width * bits / 8, layers * 4 * 8 * 128, 0, PROMPT, 1)


def published() -> list[Figure]:
    """The fitted numbers are a GPU's four, and Thor's own two for arithmetic."""

    def figures(
        name: str, size: str, weights: str, prefill: float, decode: float, ms: float | None
    ) -> list[Figure]:
        device, row = read_device(name), f"{name}, {size} {weights}"

        def model(fitted: np.ndarray) -> Roofline:
            shared = Efficiency(*fitted[:4])
            own = shared._replace(plain=fitted[4], unpacking=fitted[5]) if name == "jetson-thor" else shared
            return Roofline(qwen3_vl(size, weights), device, own)

        return [
            Figure(row, "prefill", PROMPT / prefill, lambda f: model(f).append(PROMPT, 0).total),
            Figure(row, "decoding", 1 / decode, lambda f: model(f).append(1, PROMPT).total),
            *([Figure(row, "vision", ms / 1000, lambda f: model(f).encode(1).total)] if ms else []),
        ]

    return [figure for row in PUBLISHED for figure in figures(*row)]


def measured(model: str, folder: Path, frames: int) -> list[Figure]:
    loaded, network = load(folder, provider="cpu"), read_network(model, None)
    target = find_backend(loaded.manifest.backend, with_measured_rates(read_device("cpu")))
    recipe = target.recipe(loaded.manifest.precision, loaded.manifest.calibration is not None)
    shapes, runner = Deployment(network, target, recipe).shapes(context_for(network, frames)), loaded.runner
    window, picture = frames * shapes.frame_tokens, np.zeros(loaded.pixels.shape, np.uint8)

    def figure(
        what: str, work: Callable[[], object], estimate: Callable[[Roofline], float], runs: int
    ) -> Figure:
        times = []
        for _ in range(runs):
            runner.truncate(min(runner.length, window))
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        roofline = Roofline(shapes, target.device, CPU)
        return Figure(
            folder.name,
            what,
            float(np.median(times)),
            lambda f: estimate(replace(roofline, efficiency=Efficiency(*f))),
        )

    return [
        figure("vision", lambda: runner.encode_frames([picture]), lambda r: r.encode(1).total, 3),
        figure("prefill", lambda: runner.append([100] * window), lambda r: r.append(window, 0).total, 1),
        figure(
            "question",
            lambda: runner.append([100] * QUESTION_TOKENS),
            lambda r: r.append(QUESTION_TOKENS, window).total,
            7,
        ),
        figure("decoding", lambda: runner.append([100]), lambda r: r.append(1, window).total, 21),
    ]


def fit(figures: Sequence[Figure], start: Sequence[float]) -> np.ndarray:
    """Least absolute errors of the logarithms, so that one odd board moves little. No share is over 1."""

    def errors(logs: np.ndarray) -> list[float]:
        return [np.log(figure.estimate(np.exp(logs)) / figure.seconds) for figure in figures]

    return np.exp(least_squares(errors, np.log(start), bounds=(-np.inf, 0), loss="soft_l1", f_scale=0.05).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--frames", type=int, default=32)
    args = parser.parse_args()
    figures = [
        each for folder in args.bundles for each in measured(args.model, folder, args.frames)
    ] or published()
    shipped = np.array(CPU if args.bundles else [*GPU, THOR.plain, THOR.unpacking])
    print("Shipped:", shipped, "\nFitted to all:", fit(figures, shipped).round(6))
    print("The error of each estimated rate, with its row left out of the fit (and as shipped):")
    for row in dict.fromkeys(figure.row for figure in figures):
        others = [figure for figure in figures if figure.row != row]
        fitted = fit(others, shipped) if others else shipped
        print(f"  {row}:")
        for figure in (figure for figure in figures if figure.row == row):
            left_out, as_shipped = (figure.seconds / figure.estimate(each) - 1 for each in (fitted, shipped))
            print(f"    {figure.what}, {figure.seconds:.3g} s: {left_out:+.0%} ({as_shipped:+.0%})")


if __name__ == "__main__":
    main()
