"""A decoder graph in ONNX Runtime, with a KV cache that is allocated once and never leaves its device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from deixis.errors import InputError, first_line
from deixis.runtime.backends.runner import causal_mask
from deixis.runtime.manifest import Shape
from deixis.runtime.types import Floats


def place_inputs(past: int, new: int, fused: bool) -> dict[str, Any]:
    """What tells the graph where the new rows stand."""
    if fused:
        return {"last": np.array([past + new - 1], np.int32), "total": np.array([past + new], np.int32)}
    return {"positions": np.arange(past, past + new, dtype=np.int32), "mask": causal_mask(past, new)}


class CachedDecoder:
    """`session` is a decoder or a run of its layers. Its first input takes the rows.

    The portable graph's cache is sequence-major: the past is a prefix of each buffer, and the graph writes
    its new rows straight after it. A `fused` graph is given each buffer whole, and writes into it.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        shape: Shape,
        names: Sequence[tuple[str, str]],
        fused: bool,
        device: str = "cpu",
    ) -> None:
        self._session, self._names, self._fused = session, names, fused
        self._ends = [
            next(each.name for each in ends if not any(each.name in pair for pair in names))
            for ends in (session.get_inputs(), session.get_outputs())
        ]
        self._dtype, self._row = np.dtype(shape.cache_dtype), (shape.kv_heads, shape.head_size)
        self._place = (device, 0, self._dtype.type)
        rows = (1, shape.kv_heads, shape.context, shape.head_size) if fused else (shape.context, *self._row)
        try:
            allocate = ort.OrtValue.ortvalue_from_shape_and_type
            self._buffers = [allocate(rows, self._dtype.type, device, 0) for _ in names]
        except RuntimeError as error:
            raise InputError(
                f"There is no room for a KV cache of {shape.context:,} tokens ({first_line(error)}). "
                "Export with a smaller --context."
            ) from error
        self._binding = session.io_binding()
        for (past_name, new_name), buffer in zip(names, self._buffers, strict=True) if fused else ():
            self._binding.bind_ortvalue_input(past_name, buffer)
            self._binding.bind_ortvalue_output(new_name, buffer)

    def step(self, rows: Floats, past: int, options: ort.RunOptions | None = None) -> Floats:
        binding, inputs = self._binding, {self._ends[0]: rows, **place_inputs(past, len(rows), self._fused)}
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        offset = past * self._row[0] * self._row[1] * self._dtype.itemsize
        for (past_name, new_name), buffer in (
            () if self._fused else zip(self._names, self._buffers, strict=True)
        ):
            binding.bind_input(past_name, *self._place, (past, *self._row), buffer.data_ptr())
            binding.bind_output(new_name, *self._place, (len(rows), *self._row), buffer.data_ptr() + offset)
        binding.bind_output(self._ends[1], "cpu")
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, options)
        return binding.get_outputs()[-1].numpy().copy()
