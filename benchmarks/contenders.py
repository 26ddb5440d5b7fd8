"""The steps of benchmarks/speed.py. Each runs in a process of its own, and prints one JSON object."""

import ctypes
import json
import math
import os
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import contest
import numpy as np

STARTED = time.perf_counter()
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTIONS = {
    "What is the hand doing?": ("pointing", "holding something", "waving"),
    "Where is this?": ("a bedroom", "a kitchen", "outdoors", "an office"),
    "Is it day or night?": ("day", "night"),
    "How many fingers are held out?": ("0", "1", "2", "5"),
    "Who might have filmed it?": ("a cook", "a tourist", "someone at home", "a robot"),
    "Which hand is it?": ("the left", "the right"),
    "What is this?": (),
    "Write a caption.": (),
}


def prompt_rows(model: Any, sampled: Any, tokens: Any) -> list[np.ndarray]:
    from deixis.runtime.hands.gate import Gate
    from deixis.runtime.inputs.prompt import Question, embed

    prompts = (model.prompt(sampled, Question(*asked), Gate(0.5)) for asked in QUESTIONS.items())
    return [embed(ids, model.runner.table, *tokens) for ids in prompts]


def read_tokens(model: Any, handles: Any) -> list[list[np.ndarray]]:
    """The rows of what `model.encode` gave."""
    return [[model.runner.read(handle) for handle in each] for each in handles]


def race(
    model: Any, folder: Path, name: str, video: str, frames: int, decoder: Any = None
) -> dict[str, float]:
    from deixis.runtime.hands.gate import Gate
    from deixis.runtime.inputs.sampled_clip import sample_clip
    from deixis.runtime.media.opening import open_clip

    ready = time.perf_counter()
    sampled = sample_clip(open_clip(video), model.sampling.with_frames(frames), model.pixels, None)
    read = time.perf_counter()
    tokens = model.encode(sampled, Gate(0.5))
    model.runner.wait()
    vision = time.perf_counter() - read
    rows = prompt_rows(model, sampled, read_tokens(model, tokens))
    logits, speeds = contest.run(decoder or contest.OnRows(model.runner), rows, timed=True)
    np.save(folder / f"{name}.npy", logits)
    return {"start": ready - STARTED, "reading": read - ready, "vision": vision, **speeds}


def deixis(folder: Path, video: str, frames: int, threads: int, bundle: str) -> dict[str, float]:
    from deixis.runtime.model import load

    model = load(folder / bundle, provider="auto" if bundle == "trt" else "cpu", threads=threads)
    return race(model, folder, bundle, video, frames) | {"bytes": model.bundle.bytes}


class LlamaCpp:
    """llama.cpp's decoder as its own tools set it up: batches of 512, an fp16 cache, the last logits only."""

    def __init__(self, path: Path, threads: int, context: int, flash: bool) -> None:
        from deixis.runtime.backends.gguf.library import llama

        self._api = api = llama()
        model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        self._context = api.llama_init_from_model(model, settings)
        self._batch, self._length = api.llama_batch_ext_init(self._context), 0
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self.model = model

    def append(self, rows: np.ndarray) -> np.ndarray:
        api, batch = self._api, self._batch
        api.llama_batch_ext_clear(batch)
        for position, row in enumerate(rows, self._length):
            data = api.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
            entry = api.llama_batch_ext_add_embd(batch, 0, data)
            api.llama_batch_ext_set_pos(batch, entry, ctypes.byref(ctypes.c_int32(position)))
        api.llama_batch_ext_set_output_logits(batch, entry, True)
        if api.llama_process(self._context, api.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError("llama.cpp failed")
        self._length += len(rows)
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocabulary,)).copy()

    def truncate(self, length: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
        self._length = length


def llama_cpp(folder: Path, video: str, frames: int, threads: int, flash: str) -> dict[str, float]:
    """On the GGUF bundle's files, whose tensors are those of upstream's converter. It hashes nothing."""
    from contextlib import ExitStack

    from deixis.runtime.backends.gguf.encoders import Projector
    from deixis.runtime.bundle.files import LLM, Bundle
    from deixis.runtime.bundle.manifest import read_manifest
    from deixis.runtime.generate.answerer import Answerer

    bundle = Bundle(folder / "gguf", manifest := read_manifest(folder / "gguf"))
    decoder = LlamaCpp(bundle.path(LLM), threads, 80 * frames + 512, flash == "on")
    encoder = SimpleNamespace(
        shape=manifest.shape,
        table=bundle.embeddings(),
        batch=1,
        encode_frames=Projector(bundle, decoder.model, False, threads, 1, ExitStack()),
        encode_hands=list,
        read=np.asarray,
        wait=lambda: None,
    )
    model = Answerer(encoder, bundle.prompter(), manifest.pixels, manifest.sampling, manifest.hands)
    size = sum(record.bytes for name, record in manifest.files.items() if name.endswith(".gguf"))
    return race(model, folder, f"llama-{flash}", video, frames, decoder) | {"bytes": size}


def gguf_in_turns(folder: Path, video: str, frames: int, threads: int) -> dict[str, float]:
    """How many times as fast our runner is as llama.cpp itself. They alternate, so that noise hits both."""
    from deixis.runtime.model import load

    runner = load(folder / "gguf", provider="cpu", threads=threads).runner
    theirs = LlamaCpp(folder / "gguf" / "model.gguf", threads, 80 * frames + 512, False)
    prefix, (question, *_) = contest.split_prefix(list(np.load(folder / "rows.npz").values()))
    steps = {
        "prefill": [(at, prefix[at : at + runner.chunk]) for at in range(0, len(prefix), runner.chunk)],
        "question": [(len(prefix), question)] * 20,
        "decoding": [(len(prefix), question[-1:])] * 200,
    }
    ratios, decoders = {}, (contest.OnRows(runner), theirs)
    for name, each in steps.items():
        spent = [0.0, 0.0]
        for number, (past, rows) in enumerate(each):
            for side in (number % 2, 1 - number % 2):
                started = time.perf_counter()
                decoders[side].truncate(past)
                decoders[side].append(rows)
                spent[side] += time.perf_counter() - started
        ratios[name] = spent[1] / spent[0]
    return ratios


def transformers(folder: Path, video: str, frames: int, threads: int) -> dict[str, float]:
    """With its own processor. Its logits are the reference, and its prompts' rows go to the decoder peers."""
    import torch
    from transformers import DynamicCache

    from deixis.runtime.inputs.sampling import SamplingRule
    from deixis.runtime.media.opening import open_clip
    from support.oracle import Oracle

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    oracle, ready = Oracle(MODEL), time.perf_counter()
    clip, model = open_clip(video), oracle.model
    wanted = SamplingRule(frames=frames).indices(clip.expected_frames)
    taken = [(f.picture, f.time, f.time + f.duration) for f in clip.frames() if f.index in wanted]
    pictures, times, ends = zip(*taken, strict=True)

    def inputs(text: str, options: tuple[str, ...]) -> Any:
        text += "".join(f"\n{letter}. {each}" for letter, each in zip("ABCD", options, strict=False))
        text += "\nAnswer with the letter." * bool(options)
        return oracle.inputs(pictures, times, ends[-1], text, suffix=" Answer:" * bool(options))

    first, read = inputs(*next(iter(QUESTIONS.items()))), time.perf_counter()
    cache, marks = DynamicCache(), []
    with model.model.connector.register_forward_hook(lambda *_: marks.append(time.perf_counter())):
        result = model(input_ids=first.ids, pixel_values=first.pixels, logits_to_keep=1, cache=cache)
    forward, groups = time.perf_counter() - read, []
    for asked in QUESTIONS.items():
        rows = model.get_input_embeddings()(ids := inputs(*asked).ids[0])
        rows[ids == oracle.image_id] = torch.cat(result.image_outputs.pooler_output).flatten(0, -2)
        groups.append(rows.numpy())

    class Warm:
        """The forward pass above has filled the cache with the prefix."""

        def append(self, rows: np.ndarray) -> np.ndarray:
            if len(rows) == len(contest.split_prefix(groups)[0]):
                return rows
            return (
                model(inputs_embeds=torch.from_numpy(rows)[None], cache=cache, logits_to_keep=1)
                .logits[0, -1]
                .numpy()
            )

        def truncate(self, length: int) -> None:
            if length:
                cache.crop(length - cache.get_seq_length())

    logits, speeds = contest.run(Warm(), groups, timed=True)
    np.save(folder / "transformers.npy", logits)
    np.savez(folder / "rows.npz", *groups)
    stages = {
        "start": ready - STARTED,
        "reading": read - ready,
        "vision": marks[0] - read,
        "forward": forward,
    }
    size = sum(4 * each.numel() for each in model.parameters())
    return speeds | stages | {"prefill": forward - stages["vision"] - speeds["question"], "bytes": size}


def peers_input(folder: Path, video: str, frames: int, threads: int) -> dict[str, float]:
    """Also counts the multiplications and additions of the cold clip, in linear layers and in attention."""
    from decoder_peers import write_llm

    from deixis.models.source import Source

    write_llm(MODEL, [prompts := list(np.load(folder / "rows.npz").values())], folder / "llm")
    network, tokens = Source(MODEL).architecture, len(prompts[0])
    vision, decoder, patches = network.vision, network.decoder, network.vision.patches
    uses = {"vision": frames * patches, "projector": frames * vision.tokens, "decoder": tokens}
    layers = [name for name in network.linears if name != "decoder.head"]
    linear = sum(2 * math.prod(network.matrix(name)) * uses[name.split(".")[0]] for name in layers)
    attention = 4 * frames * vision.layers * patches**2 * vision.width
    attention += 2 * decoder.layers * tokens**2 * decoder.heads * decoder.head_size
    return {"linear": linear, "attention": attention, "tokens": tokens}


def ceiling(folder: Path, video: str, frames: int, threads: int) -> dict[str, float]:
    """The best rate of a large matrix product, in operations a second, in torch or ONNX Runtime."""
    import onnxruntime
    import torch
    from onnx import TensorProto, helper, numpy_helper

    torch.set_num_threads(threads)
    options, size = onnxruntime.SessionOptions(), 2048
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    left, right = np.random.default_rng(0).integers(0, 64, (2, size, size))

    def in_runtime(kind: str, a: np.ndarray, b: np.ndarray) -> Callable[[], Any]:
        types = (
            helper.np_dtype_to_tensor_dtype(a.dtype),
            TensorProto.FLOAT if kind == "MatMul" else TensorProto.INT32,
        )
        ends = [[helper.make_tensor_value_info(n, t, a.shape)] for n, t in zip("ac", types, strict=True)]
        graph = helper.make_graph(
            [helper.make_node(kind, "ab", "c")], "", *ends, [numpy_helper.from_array(b, "b")]
        )
        graph.name = kind
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda: session.run(None, {"a": a})

    def rate(*products: Callable[[], Any]) -> float:
        return 2 * size**3 / min(min(timeit.repeat(each, number=1, repeat=10)) for each in products)

    floats, small = ([torch.from_numpy(m.astype(t)) for m in (left, right)] for t in (np.float32, np.int8))
    return {
        "fp32": rate(in_runtime("MatMul", *(m.numpy() for m in floats)), lambda: torch.mm(*floats)),
        "int8": rate(
            in_runtime("MatMulInteger", left.astype(np.uint8), small[1].numpy()),
            lambda: torch._int_mm(*small),
        ),
    }


if __name__ == "__main__":
    step, where, clip_path, count, cores, *more = sys.argv[1:]
    print(json.dumps(globals()[step](Path(where), clip_path, int(count), int(cores), *more)))
