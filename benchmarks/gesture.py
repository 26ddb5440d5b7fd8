"""The demo adapter on an unseen seed: parity at each precision, the sweep of τ, and no video at all."""

import argparse
from pathlib import Path

from deixis.calib.datasets.questions import read_questions
from deixis.calib.synth import QUESTIONS, synthesize
from deixis.export.pipeline import export
from deixis.models.source import DEMO, DEMO_MODEL
from deixis.parity.evaluation import answer_all, deployed_accuracy
from deixis.parity.gate import parity
from deixis.parity.scoring.model_under_test import bundle_under_test
from deixis.parity.scoring.replies import Protocol
from deixis.parity.trials import SavedEncodings, vision_digest
from deixis.runtime.model import load
from deixis.runtime.types import quiet

SWEEP = [*(Protocol(tau=tau) for tau in (0.3, 0.7, 1)), Protocol(blind=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the questions, bundles and reports")
    parser.add_argument("--precisions", nargs="+", default=["int8", "int4", "fp16", "fp32"])
    parser.add_argument("--backend", default="onnx")
    parser.add_argument("--device", help="for TensorRT, whose graphs are then judged in ONNX Runtime")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--questions", type=int, default=672)
    parser.add_argument("--tolerance", type=float, default=2)
    parser.add_argument("--calibrated", action="store_true", help="on the scenes of another seed")
    args = parser.parse_args()
    if not (path := args.folder / "scenes" / QUESTIONS).exists():
        synthesize(path.parent, seed=args.seed, questions=args.questions)
    if args.calibrated and not (args.folder / "calibration").exists():
        synthesize(args.folder / "calibration", seed=args.seed + 1, questions=96)
    calib = args.folder / "calibration" / QUESTIONS if args.calibrated else None
    questions, target = read_questions(path), {"backend": args.backend, "device": args.device}
    for precision in args.precisions:
        folder = args.folder / f"{args.backend}-{precision}"
        exported = export(DEMO_MODEL, folder, adapter=DEMO, precision=precision, calib=calib, **target)
        model = load(folder, provider="cpu")
        model.kept = SavedEncodings(args.folder / vision_digest(model.manifest, model.runner.provider))
        result = parity(model, questions, tolerance=args.tolerance, report=folder.with_suffix(".html"))
        print(folder.name, exported.bundle.bytes, exported.bits_per_weight, result.comparison, flush=True)
        for protocol in SWEEP * (folder.name == "onnx-int8"):
            replies = answer_all(bundle_under_test(model, protocol), questions, "Answering", quiet)
            print(protocol, f"{deployed_accuracy(questions.items, replies):.1f}%", flush=True)


if __name__ == "__main__":
    main()
