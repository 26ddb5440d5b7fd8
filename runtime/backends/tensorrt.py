"""The TensorRT runner."""

import weakref

import numpy as np

from deixis.devices.gpu import Driver, NoGpuError, find_gpu
from deixis.devices.profile import gpu_precisions
from deixis.errors import CheckError, InputError
from deixis.runtime.backends.runner import Runner, cache_names, causal_mask
from deixis.runtime.bundle import ADAPTER, DECODER, VISION, Bundle
from deixis.runtime.hands.networks import INPUT_SIZES, Network, bundled_network
from deixis.runtime.scores import relative_error
from deixis.runtime.tensorrt.engines import EngineStore
from deixis.runtime.tensorrt.execution import Execution, Host
from deixis.runtime.tensorrt.library import library_for
from deixis.runtime.tensorrt.shapes import DECODE, PREFILL, decoder_shapes, padded
from deixis.runtime.tensorrt.stream import ALIGNMENT
from deixis.runtime.types import Floats, Progress

_HAND_ERROR = 0.01


class TensorRtRunner(Runner):
    """The KV cache is one allocation, which never leaves the GPU.

    A cache row's address need not be aligned as TensorRT asks, so the decoder writes its new rows aside,
    and one copy moves those of all layers into place.
    """

    def __init__(self, bundle: Bundle, progress: Progress) -> None:
        manifest = bundle.manifest
        super().__init__(manifest.shape)
        try:  # First, because TensorRT can crash when it loads an engine without a GPU.
            driver = Driver()
        except NoGpuError as error:
            raise InputError(
                f"{bundle.folder} is a TensorRT bundle, which needs an NVIDIA GPU, and {error}. "
                "Pass --provider cpu to run its graphs in ONNX Runtime, or export with --backend onnx."
            ) from error
        gpu = find_gpu(driver)
        if beyond := set(manifest.layers.values()).difference(gpu_precisions(gpu.sm)):
            raise InputError(f"The {gpu.name} can't run {', '.join(sorted(beyond))}. Export for this device.")
        library = library_for(gpu.sm)
        self.provider = f"{library.name} {library.version} on {gpu.name}"
        self._store = EngineStore(bundle, library, gpu, progress)
        graphs = [DECODER, VISION, *([ADAPTER] if manifest.hands.adapter else [])]
        files = {graph: self._store.find(graph) for graph in graphs}  # All builds come before any load.
        self.proof = self._store.proof(list(files.values()))

        self._host = host = Host(driver, library)
        self._close = weakref.finalize(self, host.stream.close)
        self._decoder = host.load(files.pop(DECODER).path)
        self._encoders = {graph: Execution(host, host.load(file.path)) for graph, file in files.items()}
        self._new_cache()

    def _new_cache(self) -> None:
        host, shape, decoder = self._host, self.shape, self._decoder
        host.stream.enter()
        names = cache_names(shape.layers)
        self._row = shape.kv_heads * shape.head_size * np.dtype(shape.cache_dtype).itemsize
        self._cache, self._fresh = (self._rows(len(names), n) for n in (padded(shape.context), shape.chunk))
        resident = {
            name: start + number * pitch
            for number, pair in enumerate(names)
            for name, (start, pitch) in zip(pair, (self._cache, self._fresh), strict=True)
        }
        self._steps = {
            profile: Execution(
                host,
                decoder,
                profile=profile,
                largest=decoder_shapes(shape, new, padded(shape.context)),
                resident=resident,
                graphs=profile == DECODE,
            )
            for profile, new in ((PREFILL, shape.chunk), (DECODE, 1))
        }

    def close(self) -> None:
        self._close()

    def hand_network(self, bundle: Bundle, graph: str, threads: int | None) -> Network:
        """On the GPU, once it has matched ONNX Runtime on the CPU."""
        file = self._store.find(graph)
        self._host.stream.enter()
        execution = Execution(self._host, self._host.load(file.path))

        def network(image: Floats) -> list[Floats]:
            self._require_open()
            return [value for _, value in sorted(execution.run({"image": image}).items())]

        if not (proof := self._store.proof([file])).exists():
            size = INPUT_SIZES[graph]
            image = np.random.default_rng(0).random((1, size, size, 3), np.float32)
            pairs = zip(bundled_network(bundle, graph, threads)(image), network(image), strict=True)
            if not all(relative_error(*pair) <= _HAND_ERROR for pair in pairs):
                raise CheckError(f"On this GPU, {graph} doesn't match the CPU's result. Pass --keypoints.")
            proof.touch()
        return network

    def _rows(self, tensors: int, rows: int) -> tuple[int, int]:
        """The address of the first tensor, and the distance to each next one."""
        pitch = -(-rows * self._row // ALIGNMENT) * ALIGNMENT
        return self._host.stream.allocate(tensors * pitch), pitch

    def _require_open(self) -> None:
        if not self._close.alive:
            raise ValueError("this runner is closed")

    def _encode_frame(self, pixels: Floats) -> Floats:
        self._require_open()
        return self._encoders[VISION].run({"pixels": pixels})["tokens"]

    def _encode_hand(self, joints: Floats) -> Floats:
        self._require_open()
        return self._encoders[ADAPTER].run({"joints": joints})["token"]

    def _step(self, embeddings: Floats, past: int) -> Floats:
        self._require_open()
        new, fed = len(embeddings), padded(past)
        mask = causal_mask(fed, new)
        mask[:, past:fed] = -np.inf
        positions = np.arange(past, past + new, dtype=np.int32)
        inputs = {"embeddings": embeddings, "positions": positions, "mask": mask}
        step = self._steps[DECODE if new == 1 else PREFILL]
        logits = step.run(inputs, decoder_shapes(self.shape, new, fed))["logits"]
        if np.isfinite(logits).all():  # A NaN in the cache would get through the mask, even once truncated.
            start, pitch = self._cache
            target = (start + past * self._row, pitch)
            self._host.stream.copy_rows(self._fresh, target, new * self._row, 2 * self.shape.layers)
        return logits
