"""ONNX Runtime sessions, on the provider that was asked for or not at all."""

import json
import platform
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from deixis.errors import InputError, first_line
from deixis.runtime.backends.graph_inputs import step_inputs

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")

Session = Any

_SAMPLE_SIZES = {"batch": 1, "new": 2, "past": 1, "total": 3, "capacity": 8}
_MEND = (
    "Install an onnxruntime-gpu built for this GPU and CUDA version in place of onnxruntime, "
    "or pass --provider cpu."
)


@cache
def onnx_runtime() -> Any:
    """The library, imported on first use: a TensorRT bundle runs without it."""
    _refuse_offline_cores()
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise InputError(
            f"Can't import ONNX Runtime: {first_line(error)}. In the deixis folder, run "
            'pip install ".[cpu]", or for an NVIDIA GPU pip install ".[cuda]".'
        ) from error


def _refuse_offline_cores() -> None:
    """On Arm, versions before 1.27 abort the whole process if a core is turned off."""
    if platform.machine() != "aarch64" or not OFFLINE_CORES.is_file():
        return
    found = [
        each for name in ("onnxruntime", "onnxruntime-gpu") for each in metadata.distributions(name=name)
    ]
    old = [each.version for each in found if tuple(map(int, each.version.split(".")[:2])) < (1, 27)]
    if old and (cores := OFFLINE_CORES.read_text(encoding="ascii").strip()):
        raise InputError(
            f"ONNX Runtime {old[0]} crashes while CPU cores are turned off, as cores {cores} are here. "
            "Choose a power mode that has them all with nvpmodel, or use a TensorRT bundle."
        )


def cuda_listed() -> bool:
    """Listed is not working: only `cuda_session` tells that."""
    return CUDA in onnx_runtime().get_available_providers()


def cpu_session(model: Path, threads: int | None, widen: bool = False) -> Session:
    options = widening(session_options(threads)) if widen else session_options(threads)
    return onnx_runtime().InferenceSession(str(model), options, providers=[CPU])


def widening(options: Any) -> Any:
    """Has a portable graph's quantized weights widened to floats once, and not at every run."""
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(2**40))
    return options


def cuda_session(model: Path, threads: int | None, stream: int | None = None) -> Session:
    """Runs the graph once under the profiler, to see where each operator really runs."""
    require_cuda()
    ort = onnx_runtime()
    settings = {"use_tf32": "0"}  # TF32 keeps 10 bits of each fp32 input, which is too few for the joints.
    settings["enable_skip_layer_norm_strict_mode"] = "1"  # Or older versions sum the squares in fp16.
    settings |= {} if stream is None else {"user_compute_stream": str(stream)}
    with TemporaryDirectory() as folder:
        options = session_options(threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder) / "profile")
        # The arena grows by doubling, so weights in it could take twice their size.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        try:
            ort.preload_dlls()
            session = ort.InferenceSession(str(model), options, [(CUDA, settings)], enable_fallback=False)
            session.run(None, _sample_inputs(session))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise InputError(f"CUDA can't run {model.name}: {first_line(error)}. {_MEND}") from error
        events = json.loads(Path(session.end_profiling()).read_bytes())
    if strays := host_operators(event["args"] for event in events if "provider" in event.get("args", {})):
        raise InputError(
            f"CUDA was asked for, and {model.name} ran {', '.join(sorted(strays))} on the CPU. {_MEND}"
        )
    return session


def require_cuda() -> None:
    if not cuda_listed():
        raise InputError(f"CUDA was asked for, and this ONNX Runtime has no CUDA provider. {_MEND}")


def host_operators(nodes: Iterable[Mapping[str, Any]]) -> set[str]:
    """Those of a profile's nodes that bring a tensor to the host, or compute on one there.

    Sums of shapes are integers, and belong on the CPU.
    """

    def only_shapes(node: Mapping[str, Any]) -> bool:
        return all(kind in ("int64", "int32") for output in node["output_type_shape"] for kind in output)

    return {
        node["op_name"]
        for node in nodes
        if node["op_name"] == "MemcpyToHost" or (node["provider"] != CUDA and not only_shapes(node))
    }


def session_options(threads: int | None) -> Any:
    options = onnx_runtime().SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3
    # Sessions take turns, and one that spins while idle takes a core from the one at work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory patterns are cached by input shape, and the decoder never sees a shape twice.
    options.enable_mem_pattern = False
    return options


def dtype_of(tensor: Any) -> np.dtype[Any]:
    """Of one of a session's inputs or outputs."""
    name = tensor.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)


def _sample_inputs(session: Session) -> dict[str, Any]:
    """Zeros. For a decoder, they are two tokens after one."""
    inputs = {
        each.name: np.zeros([_SAMPLE_SIZES.get(size, size) for size in each.shape], dtype_of(each))
        for each in session.get_inputs()
    }
    return inputs | step_inputs(inputs.keys() - {"positions"}, 1, [1, 2], 1)
