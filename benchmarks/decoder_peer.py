"""One decoder-only peer, through its own API. It runs in that peer's environment, and imports no deixis."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import contest
import numpy as np


class GenAi:
    """`kind` is a precision, and after a colon the builder's algorithm."""

    @staticmethod
    def build(llm: Path, kind: str, folder: Path) -> None:
        precision, _, algorithm = kind.partition(":")
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
        command += ["-i", llm, "-o", folder, "-c", folder / "cache", "--extra_options", "prune_lm_head=true"]
        command += ["hf_token=false", *[f"algo_config={algorithm}"] * bool(algorithm)]
        subprocess.run(command, check=True, stdout=sys.stderr)

    def __init__(self, folder: Path, threads: int, longest: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self._model = genai.Model(config)
        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=longest)
        self._generator = genai.Generator(self._model, settings)

    def append(self, ids: np.ndarray) -> np.ndarray:
        self._generator.append_tokens(ids.astype(np.int32))
        return np.array(self._generator.get_logits()).reshape(-1)

    def truncate(self, length: int) -> None:
        self._generator.rewind_to(length)


class Optimum:
    @staticmethod
    def build(llm: Path, kind: str, folder: Path) -> None:
        from optimum.onnxruntime import AutoQuantizationConfig, ORTModelForCausalLM, ORTQuantizer

        model = ORTModelForCausalLM.from_pretrained(llm, export=True)
        if kind == "fp32":
            model.save_pretrained(folder)
        else:
            settings = AutoQuantizationConfig.avx512_vnni(
                False, per_channel=True, operators_to_quantize=["MatMul"]
            )
            ORTQuantizer.from_pretrained(model).quantize(settings, folder, file_suffix=None)

    def __init__(self, folder: Path, threads: int, longest: int) -> None:
        import onnxruntime
        from optimum.onnxruntime import ORTModelForCausalLM

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._model, self._past = ORTModelForCausalLM.from_pretrained(folder, session_options=options), None

    def append(self, ids: np.ndarray) -> np.ndarray:
        import torch

        past = self._past[0][0].shape[2] if self._past else 0
        result = self._model(
            input_ids=torch.from_numpy(ids)[None],
            attention_mask=torch.ones(1, past + len(ids), dtype=torch.int64),
            position_ids=torch.arange(past, past + len(ids))[None],
            past_key_values=self._past,
        )
        self._past = result.past_key_values
        return result.logits[0, -1].numpy().copy()

    def truncate(self, length: int) -> None:
        layers = self._past if length else ()
        self._past = tuple(tuple(t[:, :, :length].contiguous() for t in each) for each in layers) or None


PEERS = {"genai": GenAi, "optimum": Optimum}


def main() -> None:
    started, parser = time.perf_counter(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("kind")
    parser.add_argument("llm", type=Path, help="as benchmarks/decoder_peers.py writes it")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--timed", action="store_true")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if args.build:
        PEERS[args.peer].build(args.llm, args.kind, args.folder)
        return
    groups = [list(map(np.array, each)) for each in json.loads((args.llm / "prompts.json").read_bytes())]
    longest = max(len(ids) for prompts in groups for ids in prompts) + contest.DECODED + 1
    decoder = PEERS[args.peer](args.folder, args.threads, longest)
    ready = time.perf_counter() - started
    logits, speeds = zip(*(contest.run(decoder, prompts, args.timed) for prompts in groups), strict=True)
    np.save(args.folder / "logits.npy", np.concatenate(logits))
    print(json.dumps({"start": ready, **speeds[0]}))


if __name__ == "__main__":
    main()
