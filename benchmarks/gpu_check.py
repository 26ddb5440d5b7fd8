"""Verify and time every GPU backend that this machine has, and write a report."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from deixis.devices.profile import gpu_precisions
from deixis.errors import CheckError, InputError
from deixis.runtime.backends.registry import open_unchecked
from deixis.runtime.backends.runner import Runner
from deixis.runtime.bundle import Bundle, open_bundle
from deixis.runtime.hands.networks import INPUT_SIZES, bundled_network
from deixis.runtime.llama.library import built_for_gpu
from deixis.runtime.machine import Machine, probe_machine
from deixis.runtime.replay import replay
from deixis.runtime.types import quiet

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROVIDERS = {"onnx": "cuda", "trt": "tensorrt", "gguf": "cuda"}
COLUMNS = [
    *("Bundle", "Provider", "Verdict", "Mean KL", "Load and build, s", "Frame, ms"),
    *("Prefill, tokens/s", "Decoding, tokens/s", "Hand models, ms (on the CPU)"),
]


def seconds(work: Callable[[], object], runs: int = 5) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def timings(bundle: Bundle, runner: Runner) -> list[str]:
    manifest, steps = bundle.manifest, 32
    pixels = np.zeros((3, manifest.pixels.size, manifest.pixels.size), np.float32)
    count = min(manifest.sampling.frames * manifest.shape.tokens_per_frame, manifest.shape.context - steps)
    rows = bundle.embeddings()[np.arange(count) % manifest.shape.vocabulary]

    def prefill() -> None:
        runner.truncate(0)
        runner.append(rows)

    def decode() -> None:
        runner.truncate(count)
        for step in range(steps):
            runner.append(rows[[step % count]])

    def hand_ms(load: Callable[..., Callable[..., object]]) -> float:
        crops = {graph: np.zeros((1, size, size, 3), np.float32) for graph, size in INPUT_SIZES.items()}
        return 1000 * sum(seconds(partial(load(bundle, graph, None), crop)) for graph, crop in crops.items())

    return [
        f"{1000 * seconds(partial(runner.encode_frame, pixels)):.1f}",
        f"{count / seconds(prefill):.0f}",
        f"{steps / seconds(decode):.1f}",
        f"{hand_ms(runner.hand_network):.1f} ({hand_ms(bundled_network):.1f})"
        if manifest.hands.estimator
        else "",
    ]


def check(folder: Path) -> list[str]:
    started, bundle = time.perf_counter(), open_bundle(folder)
    runner = open_unchecked(bundle, PROVIDERS[bundle.manifest.backend], None, quiet)
    loaded = time.perf_counter() - started
    verification = replay(bundle, runner)
    verification.require("It", "")
    kl = verification.checks[-1].value
    return [runner.provider, "passed", f"{kl:.2g}", f"{loaded:.1f}", *timings(bundle, runner)]


def export_and_check(model: str, adapter: str, backend: str, precision: str) -> list[str]:
    from deixis.calib.synth import synthesize
    from deixis.export.pipeline import export
    from deixis.models.source import Source

    with TemporaryDirectory() as scratch:
        bundle, calib = Path(scratch) / "bundle", None
        if precision == "w8a8":
            joints = Source(model, adapter).hint.joints
            calib = synthesize(Path(scratch) / "scenes", questions=12, convention=joints)
        export(model, bundle, adapter=adapter, backend=backend, precision=precision, calib=calib)
        return check(bundle)


def jobs(
    machine: Machine, bundles: list[Path], *source: str
) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    """fp16 is always timed beside the quantized precisions, which are not faster on every GPU."""
    if bundles:
        yield from ((folder.name, partial(check, folder)) for folder in bundles)
        return
    for backend in backends(machine):
        on_tensorrt = gpu_precisions(machine.gpu.sm)[1:] if machine.gpu else ()
        for precision in on_tensorrt if backend == "trt" else ("fp16", "int8", "int4"):
            yield f"{backend} {precision}", partial(export_and_check, *source, backend, precision)


def backends(machine: Machine) -> list[str]:
    """Those that have a GPU here."""
    works = {each.name for each in machine.providers if each.works}
    found = [backend for backend in ("onnx", "trt") if PROVIDERS[backend] in works]
    with suppress(InputError):
        found += ["gguf"] * built_for_gpu()
    return found


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", type=Path, help="default: export --model at each precision")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--adapter", default="demo")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    args, machine = parser.parse_args(words), probe_machine()
    providers = [f"- {p.name}: {'works' if p.works else 'not run'}: {p.detail}" for p in machine.providers]
    if not backends(machine):
        print(
            "No GPU provider works here, so there is nothing to check.", *providers, sep="\n", file=sys.stderr
        )
        return 2

    gpu = machine.gpu
    where = f"{gpu.name} (SM{gpu.sm}, driver for CUDA {gpu.cuda})" if gpu else "a GPU that gave no name"
    lines = [
        f"# Measured on {where}, {date.today()}",
        "",
        f"- JetPack: {machine.jetpack or 'none'}",
        *providers,
    ]
    lines += ["", "| " + " | ".join(COLUMNS) + " |", "|---" * len(COLUMNS) + "|"]
    failed = False
    for name, job in jobs(machine, args.bundles, args.model, args.adapter):
        print(f"Checking {name}...", file=sys.stderr)
        try:
            cells = job()
        except (InputError, CheckError) as error:
            cells, failed = ["", f"FAILED: {error}"], True
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in [name, *cells]) + " |")
        args.report.write_text("\n".join(lines) + "\n", encoding="utf-8")  # Kept, should a later one crash.
    print(*lines, f"\nWrote {args.report}.", sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
