"""How far each precision is from transformers, on a folder of real clips and photos.

With --device, the bundles are TensorRT's: their engines are compiled, and their graphs run in ONNX Runtime.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from deixis.calib.recipe import NEEDS_CALIBRATION
from deixis.export.backends.registry import find_backend
from deixis.export.pipeline import export
from deixis.runtime.model import load
from support.compare import EVERYDAY, compare, encode_once
from support.oracle import Oracle
from support.tiny import REAL, make_adapter


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--adapter", action="store_true", help="add a random keypoint adapter and LoRA")
    parser.add_argument("--frames", type=int, default=4)
    parser.add_argument("--precisions", nargs="+")
    args = parser.parse_args()
    clips = sorted(path for path in args.clips.iterdir() if path.suffix in (".mp4", ".jpg", ".png"))
    cases = [(clip, args.frames, args.adapter, question) for clip in clips for question in EVERYDAY]
    adapter = make_adapter(folder / "adapter", REAL, width=576, spread=0.005) if args.adapter else None
    oracle = Oracle(REAL, adapter)
    encode_once(oracle.model.model, "get_image_features")

    print(f"{len(cases)} questions, on up to {args.frames} frames each")
    print("Precision | MB | Engines, MB | Export, s | Decoder's bits | Mean KL | Worst KL | Same first token")
    uncalibrated = [
        each for each in find_backend(None, args.device).precisions if each not in NEEDS_CALIBRATION
    ]
    for precision in args.precisions or uncalibrated:
        started = time.perf_counter()
        exported = export(REAL, folder / "bundle", adapter=adapter, device=args.device, precision=precision)
        seconds, bundle = time.perf_counter() - started, exported.bundle
        model = load(bundle.folder, provider="cpu")
        model.kept = {}
        results = [compare(model, oracle, *case) for case in cases]
        kls = [result.kl for result in results]
        same = sum(result.logits.argmax() == result.oracle_logits.argmax() for result in results)
        engines = sum(bundle.manifest.files[name].bytes for name in bundle.manifest.engines)
        print(
            f"{precision} | {bundle.bytes / 1e6:.0f} | {engines / 1e6:.0f} | {seconds:.0f} | "
            f"{exported.bits_per_weight['decoder']:.1f} | {np.mean(kls):.2g} | {max(kls):.2g} | {same}",
            flush=True,
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
