"""ONNX Runtime sessions, on the provider that was asked for or not at all."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime as ort

from deixis.errors import InputError, first_line

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

_HEAVY = ("MatMul", "Gemm", "Conv", "Softmax", "Attention", "DequantizeLinear")
_MEND = (
    "Install an onnxruntime-gpu built for this GPU and CUDA version in place of onnxruntime, "
    "or pass --provider cpu."
)


def cuda_listed() -> bool:
    """Listed is not working: only `cuda_session` tells that."""
    return CUDA in ort.get_available_providers()


def cpu_session(model: Path, threads: int | None) -> ort.InferenceSession:
    return ort.InferenceSession(str(model), session_options(threads), providers=[CPU])


def cuda_session(model: Path, threads: int | None, sample: Mapping[str, Any]) -> ort.InferenceSession:
    """Runs `sample` once under the profiler, to see where the arithmetic really happens."""
    if not cuda_listed():
        raise InputError(f"CUDA was asked for, and this ONNX Runtime has no CUDA provider. {_MEND}")
    with TemporaryDirectory() as folder:
        options = session_options(threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder) / "profile")
        try:
            ort.preload_dlls()
            # TF32 keeps 10 bits of each fp32 product, which is too few for the joints.
            providers = [(CUDA, {"use_tf32": "0"})]
            session = ort.InferenceSession(str(model), options, providers=providers, enable_fallback=False)
            session.run(None, dict(sample))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise InputError(f"CUDA can't run {model.name}: {first_line(error)}. {_MEND}") from error
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    strays = {
        n["op_name"] for n in nodes if n["provider"] != CUDA and any(op in n["op_name"] for op in _HEAVY)
    }
    if strays or not any(node["provider"] == CUDA for node in nodes):
        what = ", ".join(sorted(strays)) or "everything"
        raise InputError(f"CUDA was asked for, and {model.name} ran {what} on the CPU. {_MEND}")
    return session


def session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3
    # Sessions take turns, and one that spins while idle takes a core from the one at work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory patterns are cached by input shape, and the decoder never sees a shape twice.
    options.enable_mem_pattern = False
    return options
