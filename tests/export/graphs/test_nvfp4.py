"""The graph that simulates NVFP4 computes what ONNX's own evaluator makes of the one for TensorRT."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from deixis.calib.recipe import RECIPES
from deixis.calib.stats.ranges import Range
from deixis.export.graphs.builder import Graph
from deixis.export.graphs.nvfp4 import Nvfp4Layers, SimulatedNvfp4Layers
from deixis.export.graphs.weights import WeightFile
from deixis.export.job import Job
from deixis.export.layer_plan import LayerPlan
from deixis.runtime.types import quiet


class TRT_FP4DynamicQuantize(OpRun):
    """As TensorRT's manual defines it."""

    op_domain = "trt"

    def _run(self, values, unit, block_size=None, **_):
        blocks = values.astype(np.float32).reshape(len(values), -1, block_size)
        scales = (np.abs(blocks).max(-1) / 6 / unit).astype(ml_dtypes.float8_e4m3fn)
        steps = blocks / (scales.astype(np.float32) * unit)[..., None]
        return steps.reshape(values.shape).astype(ml_dtypes.float4_e2m1fn), scales


def test_the_twins_agree(tmp_path):
    rng, name = np.random.default_rng(0), "decoder.0.up"
    matrix, rows = rng.standard_normal((48, 64), np.float32), rng.standard_normal((5, 64), np.float32)
    source = SimpleNamespace(
        tensor=lambda _: matrix.copy(), shape=lambda _: matrix.shape, layer_scale=lambda _: np.ones(1)
    )
    peaks = np.abs(rows).max(0)
    plan, ranges = {name: LayerPlan("nvfp4", np.float32, 16)}, {name: Range(peaks, peaks, 1)}
    job = Job(source, RECIPES["nvfp4"], plan, ranges, None, frozenset(), 512, quiet)
    weights = WeightFile(tmp_path / "weights")
    for layers in (Nvfp4Layers, SimulatedNvfp4Layers):
        graph = Graph(weights, layers.opset)
        graph.output("y", layers(graph, job).product(name, graph.input("x", np.float32, [5, 64])), [5, 48])
        graph.save(tmp_path / layers.saved_as())
    real = ReferenceEvaluator(onnx.load(tmp_path / "portable", "protobuf"), new_ops=[TRT_FP4DynamicQuantize])
    (expected,), exact = real.run(None, {"x": rows}), rows @ matrix.T
    (simulated,) = onnxruntime.InferenceSession(tmp_path / "cpu").run(None, {"x": rows})
    assert simulated == pytest.approx(expected, abs=1e-4)
    assert 0.1 < np.linalg.norm(simulated - exact) / np.linalg.norm(exact) < 0.17
