"""Every contender in one run, on the same model, frames and threads, each in a process of its own."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from contenders import MODEL, QUESTIONS
from decoder_peers import run_peer
from processes import measured

from deixis.devices.gpu import Driver, NoGpuError, find_gpu
from deixis.runtime.scores import kl

DECODER_PEERS = [("genai", "int8"), ("genai", "int4"), ("optimum", "fp32"), ("optimum", "int8")]
CLOSE, MEMORY = 0.01, 800e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for the bundles and models")
    parser.add_argument("--peers", type=Path, default=Path("build/peers"), help="as `make peers` fills it")
    parser.add_argument("--frames", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--without", nargs="+", default=[], choices=["genai", "optimum"], help="peers")
    args = parser.parse_args()
    folder, deixis, threads = args.folder, [sys.executable, "-m", "deixis"], ["--threads", str(args.threads)]

    def step(name: str, *more: str) -> dict[str, Any]:
        print(f"Running {name}", *more, file=sys.stderr)
        script = Path(__file__).with_name("contenders.py")
        return measured([sys.executable, script, name, folder, args.video, args.frames, args.threads, *more])

    for backend in ["onnx", "gguf", *["trt"] * has_gpu()]:
        settings = ["--backend", backend, "--precision", "int8", "--hands", "none", "-o", folder / backend]
        subprocess.run([*deixis, "export", MODEL, *settings], check=True, stdout=sys.stderr)
    rows = {"transformers fp32": step("transformers")}
    logits = {"transformers fp32": (expected := np.load(folder / "transformers.npy"))}
    work, top = step("peers_input"), step("ceiling")
    whole = {"deixis ONNX int8": ("deixis", "onnx", "onnx"), "deixis GGUF Q8_0": ("deixis", "gguf", "gguf")}
    whole |= {"deixis TensorRT int8": ("deixis", "trt", "trt")} if has_gpu() else {}
    whole |= {
        f"llama.cpp Q8_0, flash attention {on}": ("llama_cpp", on, f"llama-{on}") for on in ("on", "off")
    }
    for name, (kind, setting, saved) in whole.items():
        rows[name], logits[name] = step(kind, setting), np.load(folder / f"{saved}.npy")
    for peer, kind in (each for each in DECODER_PEERS if each[0] not in args.without):
        print(f"Running {peer} {kind}", file=sys.stderr)
        name = f"{peer} {kind}, decoder alone"
        logits[name], rows[name] = run_peer(args.peers, peer, kind, folder / "llm", "--timed", *threads)
    text, options = next(iter(QUESTIONS.items()))
    asked = [text, *(word for each in options for word in ("--option", each)), "--frames", args.frames]
    ask = measured(
        [*deixis, "ask", folder / "onnx", args.video, *asked, *threads, "--provider", "cpu", "--json"]
    )

    ideal = work["linear"] / top["int8"] + work["attention"] / top["fp32"]
    print(f"Measured: one run, {args.frames} frames, {work['tokens']:,} tokens, {args.threads} threads.")
    print(f"Ceiling: {top['fp32'] / 1e9:.0f} GFLOPS in fp32, {top['int8'] / 1e9:.0f} GOPS in int8.")
    print(
        f"With linear layers at the int8 ceiling and attention at fp32's, the clip would take {ideal:.1f} s."
    )
    if not has_gpu():
        print("TensorRT is left out: this machine has no GPU.")
    print(
        "| | Cold clip, s | Reading | Vision | Prefill | Question, ms | Tokens/s | Frames/s | Start-up, s ",
        end="",
    )
    print("| Peak, MB | Size, MB | Mean KL | Of the ceiling |")
    for name, row in rows.items():
        row["kl"] = kl(expected, logits[name])
        print(f"| {name} | {' | '.join(cells(row, args.frames, ideal))} |")
    sys.exit(not judge(rows, ask, step("gguf_in_turns")))


def has_gpu() -> bool:
    try:
        return bool(find_gpu(Driver()))
    except NoGpuError:
        return False


def cells(row: dict[str, Any], frames: int, ideal: float) -> list[str]:
    clip, pace, share = ["", "", ""], "", ""
    if "vision" in row:
        busy = row["vision"] + row["prefill"] + row["question"]
        row["cold"] = row["reading"] + busy
        clip = [f"{row[key]:.1f}" for key in ("cold", "reading", "vision")]
        pace, share = f"{frames / row['cold']:.2f}", f"{ideal / busy:.0%}"
    decoder = [f"{row['prefill']:.1f}", f"{1000 * row['question']:.0f}", f"{row['decoding']:.0f}"]
    sizes = [f"{row[key] / 1e6:,.0f}" for key in ("peak", "bytes")]
    return [*clip, *decoder, pace, f"{row['start']:.1f}", *sizes, f"{row['kl']:.2g}", share]


def judge(rows: dict[str, dict[str, Any]], ask: dict[str, Any], gguf: dict[str, float]) -> bool:
    ours, seconds = rows["deixis ONNX int8"], ask["process"]
    peers = {name: row for name, row in rows.items() if not name.startswith("deixis")}
    llama = min(row["cold"] for name, row in peers.items() if name.startswith("llama.cpp"))
    print(f"\nThe whole `deixis ask` process: {seconds:.1f} s and {ask['peak'] / 1e6:.0f} MB.")
    ratios = {
        "KL of 0.01, over ours": (CLOSE / ours["kl"], 1),
        "800 MB, over our peak": (MEMORY / ask["peak"], 1),
        "Against transformers' forward pass alone": (peers["transformers fp32"]["forward"] / seconds, 2),
        "Against llama.cpp's cold clip": (llama / seconds, 3),
    }
    close = {name: row for name, row in peers.items() if row["kl"] <= CLOSE}
    for among in (close, peers):  # The best that keeps the answers, and the best of all.
        question = min(among, key=lambda name: peers[name]["question"])
        decoding = max(among, key=lambda name: peers[name]["decoding"])
        ratios[f"Question, against {question}"] = peers[question]["question"] / ours["question"], 1.1
        ratios[f"Decoding, against {decoding}"] = ours["decoding"] / peers[decoding]["decoding"], 1.1
    for part in ("prefill", "question", "decoding"):
        ratios[f"Our GGUF runner in turns with llama.cpp, {part}"] = gguf[part], 0.95
    for name, (ratio, target) in ratios.items():
        print(f"{name}: {ratio:.2f} times (target {target:g}): {'met' if ratio >= target else 'MISSED'}")
    return all(ratio >= target for ratio, target in ratios.values())


if __name__ == "__main__":
    main()
