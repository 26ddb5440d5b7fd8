"""The host's own time for a cold clip at InternVL3-8B's shape, with a GPU that does nothing.

This checkout runs its whole GPU runner, on a driver whose calls return at once. Release 0.3.0, taken from
git, runs on a runner whose hooks return at once, so it is spared even its copies to and from the GPU.
"""

import ctypes
import pkgutil
import statistics
import subprocess
import sys
import tarfile
import time
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

ROOT, RELEASE = Path(__file__).resolve().parents[1], "743e84b"
FRAMES, SIZE, RUNS = 32, 448, 9
SHAPE = {"width": 3584, "vocabulary": 151674, "layers": 28, "kv_heads": 4, "head_size": 128}
SHAPE |= {"tokens_per_frame": 256, "context": 9472, "cache_dtype": "float16"}
IN_CHECKOUT = (
    *("bundle.files:open_bundle", "generate.answerer:Answerer", "inputs.prompt:Prompter"),
    *("inputs.prompt:Question", "inputs.sampled_clip:SampledClip", "inputs.sampled_clip:SampledFrame"),
)
IN_RELEASE = (
    *("bundle:open_bundle", "answerer:Answerer", "prompt:Prompter"),
    *("prompt:Question", "shots:Footage", "shots:Shot"),
)


class IdleDriver:
    api = SimpleNamespace(
        CUstream_flags=SimpleNamespace(CU_STREAM_NON_BLOCKING=1),
        CUmemorytype=SimpleNamespace(CU_MEMORYTYPE_DEVICE=2),
        CUDA_MEMCPY2D=SimpleNamespace,
    )
    device = 0

    def __call__(self, function: str, *args: Any) -> int:
        if function == "cuMemAllocHost":
            self.pinned = ctypes.create_string_buffer(args[0])
            return ctypes.addressof(self.pinned)
        return 256


def current_runner(manifest: Any, table: np.ndarray) -> Any:
    from deixis.runtime.backends.gpu.program import Declared
    from deixis.runtime.backends.gpu.runner import GpuRunner, Programs
    from deixis.runtime.backends.graph_inputs import cache_names

    def program(**shapes: tuple[int, ...]) -> Any:
        tensors = {name: Declared(np.dtype(np.float16), shape) for name, shape in shapes.items()}
        return SimpleNamespace(tensors=tensors, enqueue=lambda bindings: None)

    shape = manifest.shape.model_copy(update={"chunk": 1024, "batch": 8})  # As on a laptop with 8 GB.
    bundle = SimpleNamespace(manifest=manifest.model_copy(update={"shape": shape}), embeddings=lambda: table)
    cache = {name: (-1, 4, 128) for name, _ in cache_names(range(shape.layers))}
    vision, adapter = program(frames=(-1,), tokens=(-1,)), program(joints=(-1,), token=(-1,))
    runner = GpuRunner(bundle, IdleDriver())
    decoder = program(embeddings=(-1, 3584), hidden=(1, 3584), positions=(-1,), length=(1,), **cache)
    runner._start(Programs(vision, adapter, [decoder], program()))
    return runner


def released_runner(manifest: Any) -> Any:
    from deixis.runtime.backends.runner import Runner

    rng = np.random.default_rng(0)
    tokens, logits = (rng.standard_normal(size, np.float32) for size in ((256, 3584), (1, 151674)))
    hooks = {"_new_cache": None, "_encode_frame": tokens, "_encode_hand": tokens[:1], "_step": logits}
    idle = type("Idle", (Runner,), {name: lambda *_, result=each: result for name, each in hooks.items()})
    return idle(manifest.shape)


def measure(released: bool) -> float:
    """From resized frames to the first token's logits, in seconds."""
    from deixis.runtime.hands.gate import Gate
    from deixis.runtime.hands.hand import Hand

    found = (
        pkgutil.resolve_name(f"deixis.runtime.{each}") for each in (IN_RELEASE if released else IN_CHECKOUT)
    )
    open_bundle, Answerer, Prompter, Question, SampledClip, SampledFrame = found
    tiny = open_bundle(ROOT / "tests" / "released" / "v3" / "bundle")  # For InternVL3's prompt and pixels.
    shape, pixels = tiny.manifest.shape.model_copy(update=SHAPE), tiny.manifest.pixels
    manifest = tiny.manifest.model_copy(
        update={"shape": shape, "pixels": pixels.model_copy(update={"size": SIZE})}
    )
    prompter = Prompter(manifest.prompt, tiny.path("tokenizer.json").read_text(encoding="utf-8"), 256)
    rng, rules = np.random.default_rng(0), (manifest.pixels, manifest.sampling, manifest.hands)
    table = rng.normal(0, 0.02, (512, 3584)).astype(np.float16)  # The rows that its tokenizer can name.
    if released:
        model = Answerer(released_runner(manifest), prompter, table, *rules)
    else:
        model = Answerer(current_runner(manifest, table), prompter, *rules)
    pictures, joints = rng.integers(0, 256, (FRAMES, SIZE, SIZE, 3), np.uint8), rng.random((FRAMES, 21, 3))
    samples = (SampledFrame(n, n, pictures[n], Hand(0.9, joints[n]), (SIZE, SIZE)) for n in range(FRAMES))
    sampled, times = SampledClip(tuple(samples), FRAMES), []
    for _ in range(RUNS + 1):
        started = time.perf_counter()
        model.forget()
        model.logits(sampled, Question("What is this?", ("a mug", "a pen")), Gate(0.5))
        times.append(time.perf_counter() - started)
    print(f"{model.runner.length:,} tokens", file=sys.stderr)
    return statistics.median(times[1:])


def main() -> None:
    if sys.argv[1:]:
        sys.path.insert(0, sys.argv[1])
        return print(measure(released=True))
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", "--prefix=deixis/", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        before = float(subprocess.check_output([sys.executable, __file__, folder]))
    now = measure(released=False)
    print(f"Measured: 0.3.0 takes {1000 * before:.0f} ms, and this checkout {1000 * now:.1f} ms.")
    print(f"That is 1/{before / now:.0f} of its time. The target is 1/20.")


if __name__ == "__main__":
    main()
