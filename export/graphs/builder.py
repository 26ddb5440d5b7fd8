"""Build an ONNX graph whose weights go straight to disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from deixis.export.graphs.weights import WeightFile

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
_IR_VERSION = 10
# An operator's result has the type of its first input, but for these.
_TYPED_LIKE = {"Where": 1, "DequantizeLinear": 1, "QuantizeLinear": 2}
_RESULT_TYPES = {"Shape": np.dtype(np.int64), "Less": np.dtype(bool), "LessOrEqual": np.dtype(bool)}


Dims = Sequence[int | str]


class Graph:
    """A graph under construction. Each method adds what it says, and returns the name of the result.

    An empty name stands for an optional input that is left out.
    """

    def __init__(self, weights: WeightFile, opset: int = 21) -> None:
        self.weights = weights
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="deixis")
        self._values: dict[str, ir.Value] = {}
        self._types: dict[str, np.dtype[Any]] = {}
        self._casts: dict[tuple[str, np.dtype[Any]], str] = {}

    def type_of(self, value: str) -> np.dtype[Any]:
        return self._types[value]

    def input(self, name: str, dtype: DTypeLike, shape: Dims) -> str:
        self._graph.inputs.append(self._define(name, ir.Value(), dtype))
        self.label(name, name, shape)
        return name

    def output(self, name: str, value: str, shape: Dims) -> None:
        self.label(name, result := self.op("Identity", value), shape)
        self._graph.outputs.append(self._values[result])

    def more_outputs(self, names: Sequence[str], dtype: DTypeLike, shape: Dims) -> None:
        """Further results of the last operator, which leave the graph with no copy."""
        node = self._graph[-1]
        node.resize_outputs(len(node.outputs) + len(names))
        for name, value in zip(names, node.outputs[-len(names) :], strict=True):
            self._graph.outputs.append(self._define(name, value, dtype))
            self.label(name, name, shape)

    def extra_result(self, index: int) -> str:
        """An optional result of the last operator, of the same type as its first."""
        (node := self._graph[-1]).resize_outputs(index + 1)
        for skipped in node.outputs[1:index]:
            skipped.name = ""
        self._define(name := f"{node.name}.{index}", node.outputs[index], self._types[str(node.name)])
        return name

    def label(self, name: str, value: str, shape: Dims) -> None:
        """Gives a value that name in the saved graph, with its type and shape."""
        labelled = self._values[value]
        labelled.name, labelled.shape = name, ir.Shape(shape)
        labelled.dtype = ir.DataType.from_numpy(self.type_of(value))

    def weight(self, name: str, array: NDArray[Any]) -> str:
        self.weights.add(name, array)
        return self.stored(name)

    def stored(self, name: str) -> str:
        """A tensor that the weight file holds."""
        return name if name in self._values else self._initializer(name, self.weights[name])

    def view(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> str:
        """Makes this graph read a stored tensor's bytes as another type and shape."""
        stored, self._types[name] = self.weights[name], np.dtype(dtype)
        kind, place = ir.DataType.from_numpy(np.dtype(dtype)), (stored.location, stored.offset, stored.length)
        self._values[name].const_value = ir.ExternalTensor(*place, kind, shape=ir.Shape(shape), name=name)
        return name

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        """Shapes, axes and scalars stay inside the graph, where shape inference can read them."""
        name = f"constant.{len(self._graph.initializers)}"
        return self._initializer(name, ir.Tensor(np.array(value, dtype), name=name))

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name, operands = (
            f"{kind}.{len(self._graph)}",
            [self._values[each] if each else None for each in inputs],
        )
        self._graph.opset_imports.setdefault(domain, 1)
        self._graph.append(node := ir.node(kind, operands, attributes, domain=domain, name=name))
        dtype = _RESULT_TYPES.get(kind, self._types[inputs[_TYPED_LIKE.get(kind, 0)]])
        self._define(name, node.outputs[0], dtype)
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        if self.type_of(value) == (target := np.dtype(dtype)):
            return value
        if (value, target) not in self._casts:
            result = self.op("Cast", value, to=int(ir.DataType.from_numpy(target)))
            self._casts[value, target], self._types[result] = result, target
        return self._casts[value, target]

    def widest(self, *values: str, least: DTypeLike = np.float16) -> list[str]:
        """The values in the widest of their types, and at least in `least`."""
        dtype = np.result_type(least, *map(self.type_of, values))
        return [self.cast(value, dtype) for value in values]

    def size(self, value: str, axis: int, name: str | None = None) -> str:
        """One dimension, as a vector. `name` is for the node that reads it."""
        shape = self.op("Shape", value)
        self._graph[-1].name = name or shape
        return self.slice(shape, 0, axis, axis + 1)

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.constant(shape))

    def reshape_as(self, value: str, other: str) -> str:
        return self.op("Reshape", value, self.op("Shape", other), allowzero=1)

    def transpose(self, value: str, *order: int) -> str:
        return self.op("Transpose", value, perm=order)

    def slice(self, value: str, axis: int, start: int, stop: int = 2**31 - 1) -> str:
        return self.op("Slice", value, *(self.constant([each]) for each in (start, stop, axis)))

    def save(self, path: Path) -> None:
        version = _IR_VERSION + (self._graph.opset_imports[""] >= 23)
        ir.save(ir.Model(self._graph, ir_version=version, producer_name="deixis"), path)

    def _initializer(self, name: str, tensor: ir.TensorProtocol) -> str:
        self._graph.register_initializer(
            self._define(name, ir.Value(const_value=tensor), tensor.dtype.numpy())
        )
        return name

    def _define(self, name: str, value: ir.Value, dtype: DTypeLike) -> ir.Value:
        value.name, self._values[name], self._types[name] = name, value, np.dtype(dtype)
        return value
