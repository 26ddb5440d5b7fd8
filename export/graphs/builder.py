"""Build an ONNX graph whose weights go straight to disk."""

import math
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo

OPSET = 21
_IR_VERSION = 10
_ALIGNMENT = 64


class WeightFile:
    """External data. Graphs that share one store a tensor of the same name once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored: dict[str, TensorProto] = {}
        path.write_bytes(b"")

    def add(self, name: str, array: NDArray[Any]) -> TensorProto:
        if name not in self._stored:
            data: NDArray[Any] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            if array.dtype == ml_dtypes.int4:
                data = (data[0::2] & 15) | (data[1::2] << 4)
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = {"location": self._path.name, "offset": file.tell(), "length": data.size}
                file.write(data.data)
            self._stored[name] = TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
                external_data=[onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()],
            )
        return self._stored[name]

    def bits_per_weight(self, layers: Container[str]) -> float:
        """All that is stored for those of `layers` that are in this file, over their number of weights."""
        tensors = [tensor for name, tensor in self._stored.items() if name.rpartition(".")[0] in layers]
        stored = sum(ExternalDataInfo(tensor).length or 0 for tensor in tensors)
        return 8 * stored / sum(math.prod(t.dims) for t in tensors if t.name.endswith(".weight"))


class Graph:
    """Values are names. Each method adds what it says and returns the name of the result."""

    def __init__(self, weights: WeightFile) -> None:
        self._weights, self._used = weights, set[str]()
        self._graph = onnx.GraphProto(name="deixis")

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._graph.input.append(_info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name], name=f"output.{name}"))
        self._graph.output.append(_info(name, dtype, shape))

    def more_outputs(self, names: Sequence[str], dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        """Further results of the last operator, which leave the graph with no copy."""
        self._graph.node[-1].output.extend(names)
        self._graph.output.extend(_info(name, dtype, shape) for name in names)

    def name(self, name: str, value: str) -> str:
        """Renames the result of the last operator."""
        assert self._graph.node[-1].output[0] == value
        self._graph.node[-1].output[0] = name
        return name

    def weight(self, name: str, array: NDArray[Any]) -> str:
        if name not in self._used:
            self._used.add(name)
            self._graph.initializer.append(self._weights.add(name, array))
        return name

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        """Shapes, axes and scalars stay inside the graph, where shape inference can read them."""
        name = f"constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, domain: str | None = None, **attributes: Any) -> str:
        name = f"{kind}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, domain=domain, **attributes))
        return name

    def cast(self, value: str, source: DTypeLike, target: DTypeLike) -> str:
        if np.dtype(source) == np.dtype(target):
            return value
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.constant(shape))

    def transpose(self, value: str, *order: int) -> str:
        return self.op("Transpose", value, perm=order)

    def slice(self, value: str, axis: int, start: int, stop: int = 2**31 - 1) -> str:
        return self.op("Slice", value, *(self.constant([each]) for each in (start, stop, axis)))

    def save(self, path: Path) -> None:
        others = sorted({node.domain for node in self._graph.node} - {""})
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in others)]
        model = helper.make_model(
            self._graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="deixis"
        )
        path.write_bytes(model.SerializeToString())


def _info(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
