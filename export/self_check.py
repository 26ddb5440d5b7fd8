"""The export's check of what it wrote: every set of graphs replays the golden data."""

from typing import Literal

from deixis.export.layerwise import LayerwiseRunner
from deixis.runtime.backends.onnx.cpu_runner import OnnxRunner
from deixis.runtime.backends.onnx.cuda_runner import OnnxCudaRunner
from deixis.runtime.backends.runner import Runner
from deixis.runtime.bundle.files import DECODER, VISION, Bundle, Flavour, graph_name
from deixis.runtime.bundle.replay import Verification, replay, replay_vision
from deixis.runtime.types import Progress

Checker = Literal["cpu", "cuda"]
"""Where an export runs the full-precision model and its self-check."""


def check_graphs(bundle: Bundle, whole: bool, provider: Checker, progress: Progress) -> Verification:
    """Returns the first failure, or else the last result.

    A model that is not `whole` goes layer by layer, and its decoder is run alone only to explain a failure.
    """
    # CUDA lacks kernels for some of the portable graphs' quantized forms.
    plain = set(bundle.manifest.layers.values()) <= {"fp16", "fp32"}

    def runner(flavour: Flavour) -> Runner:
        if provider == "cuda" and (flavour == "cuda" or (flavour == "portable" and plain)):
            return OnnxCudaRunner(bundle, None, flavour)
        return (OnnxRunner if whole else LayerwiseRunner)(bundle, None, flavour)

    order: list[Flavour] = ["portable", "cuda", "cpu"] if provider == "cpu" else ["portable", "cpu", "cuda"]
    flavours = [each for each in order if graph_name(VISION, each) in bundle.manifest.files]
    if bundle.manifest.has_nvfp4:  # Only TensorRT can run its portable decoder.
        flavours = ["cpu"]
    for flavour in flavours:
        if whole or graph_name(DECODER, flavour) in bundle.manifest.files:
            found = replay(bundle, runner(flavour), progress, decoder_alone=whole)
            if not (whole or found.passed):
                found = replay(bundle, runner(flavour), progress)
        elif not (vision := replay_vision(bundle, runner(flavour))).passed:
            found = vision  # Its decoder is the portable one, which has passed and would take many minutes.
        if not found.passed:
            break
    return found
