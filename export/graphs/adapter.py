"""The keypoint adapter, always in fp32: finger pose is a quarter of a percent of its input."""

import math

import numpy as np

from deixis.export.graphs.builder import Graph
from deixis.models.checkpoint.keypoint_mlp import INPUTS
from deixis.models.keypoint_adapter import KeypointAdapter
from deixis.runtime.hands.hand import JOINTS


def build_adapter(graph: Graph, adapter: KeypointAdapter, width: int) -> None:
    """Zeros fill a token up to `width`."""

    def parameters(name: str) -> list[str]:
        state = adapter.get_submodule(name).state_dict()
        return [graph.weight(f"{name}.{role}", state[role].numpy()) for role in ("weight", "bias")]

    joints = graph.input("joints", np.float32, ["batch", JOINTS, 3])
    flat = graph.reshape(graph.transpose(joints, 0, 2, 1) if adapter.by_axis else joints, -1, INPUTS)
    if adapter.norm.state_dict():
        flat = graph.op("LayerNormalization", flat, *parameters("norm"), axis=-1, epsilon=adapter.eps)
    hidden = _gelu(graph, graph.op("Gemm", flat, *parameters("fc1"), transB=1), adapter.gelu.approximate)
    token = graph.op("Gemm", hidden, *parameters("fc2"), transB=1)
    if more := width - adapter.fc2.out_features:
        token = graph.op("Pad", token, graph.constant([0, 0, 0, more]))
    graph.output("token", token, ["batch", width])


def _gelu(graph: Graph, x: str, approximate: str) -> str:
    """Written out, since one graph serves every provider, and CUDA's opset has no Gelu."""

    def times(value: str, factor: float) -> str:
        return graph.op("Mul", value, graph.constant(factor, np.float32))

    if approximate == "tanh":
        cubic = graph.op("Add", x, times(graph.op("Mul", x, graph.op("Mul", x, x)), 0.044715))
        gate = graph.op("Tanh", times(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = graph.op("Erf", times(x, math.sqrt(0.5)))
    return graph.op("Mul", times(x, 0.5), graph.op("Add", gate, graph.constant(1, np.float32)))
