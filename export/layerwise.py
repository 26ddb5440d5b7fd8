"""Run a bundle's graphs a layer at a time, so that the self-check needs no room for the whole model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper
from onnx.utils import Extractor

from deixis.export.graphs.decoder import HIDDEN
from deixis.runtime.backends.onnx import vision_session
from deixis.runtime.backends.onnx_decoder import CachedDecoder, place_inputs
from deixis.runtime.backends.runner import Steps, cache_names, finite
from deixis.runtime.backends.sessions import CPU, cpu_session, session_options
from deixis.runtime.bundle import ADAPTER, DECODER, DECODER_CPU, Bundle
from deixis.runtime.types import Floats, Progress


class LayerwiseRunner:
    """It cuts the decoder's own graph, and feeds each piece the chunks and the cache that a runner would."""

    provider = f"{CPU}, a layer at a time"

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._shape = bundle, bundle.manifest.shape

    @cached_property
    def _vision(self) -> ort.InferenceSession:
        return vision_session(self._bundle, False, None)

    def encode_frame(self, pixels: Floats) -> Floats:
        return finite(self._vision.run(None, {"pixels": pixels[None]})[0], "vision encoder")

    def encode_hand(self, joints: Floats) -> Floats:
        session = cpu_session(self._bundle.path(ADAPTER), None)
        return finite(session.run(None, {"joints": joints[None]})[0][0], "keypoint adapter")

    def run_all(self, sequences: Sequence[Steps], progress: Progress) -> Floats:
        vars(self).pop("_vision", None)
        fused, layers = DECODER_CPU in self._bundle.manifest.files, self._shape.layers
        model = onnx.load(self._bundle.path(DECODER_CPU if fused else DECODER), load_external_data=False)
        cuts = ["embeddings", *(f"{HIDDEN}.{number}" for number in range(layers))]
        rows = ("new", self._shape.width)
        model.graph.value_info.extend(
            helper.make_tensor_value_info(c, TensorProto.FLOAT, rows) for c in cuts[1:]
        )
        graph, names = Extractor(model), cache_names(layers)
        for number, (start, end) in enumerate(pairwise(cuts)):
            progress("Checking the decoder", number, layers + 1)
            past, new = zip(*(own := names[2 * number : 2 * number + 2]), strict=True)
            piece = graph.extract_model([start, *place_inputs(0, 1, fused), *past], [end, *new])
            layer = CachedDecoder(self._load(piece), self._shape, own, fused)
            sequences = [list(self._run(layer, steps)) for steps in sequences]
            del layer
        head = self._load(graph.extract_model([cuts[-1]], ["logits"]))
        logits = [head.run(None, {cuts[-1]: step[-1:]})[0][0] for steps in sequences for step in steps]
        return finite(np.stack(logits), "decoder")

    def _load(self, piece: onnx.ModelProto) -> ort.InferenceSession:
        options, folder = session_options(None), str(self._bundle.folder)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if self._bundle.manifest.backend == "trt":  # Its weights are then widened once, not at every step.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            options.add_session_config_entry(
                "optimization.constant_folding_max_output_size_in_bytes", str(2**40)
            )
        return ort.InferenceSession(piece.SerializeToString(), options, providers=[CPU])

    def _run(self, layer: CachedDecoder, steps: Steps) -> Iterator[Floats]:
        chunk, past = self._shape.chunk, 0
        for step in steps:
            starts = range(0, len(step), chunk)
            yield np.concatenate([layer.step(step[at : at + chunk], past + at) for at in starts])
            past += len(step)
