"""Run a bundle's graphs a layer at a time, so that the self-check needs no room for the whole model."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np
import onnx
from onnx.utils import Extractor

from deixis.export.graphs.attention import PAST_ROWS
from deixis.export.graphs.decoder import CUT
from deixis.runtime.backends.graph_inputs import Arrays, cache_names
from deixis.runtime.backends.host_runner import join
from deixis.runtime.backends.onnx.cpu_runner import OnnxRunner
from deixis.runtime.backends.onnx.decoder import CachedDecoder
from deixis.runtime.backends.onnx.sessions import CPU, Session, onnx_runtime, session_options, widening
from deixis.runtime.backends.runner import Positions, Steps, finite
from deixis.runtime.backends.segments import chunks, token_count
from deixis.runtime.bundle.files import HEAD, Bundle, Flavour
from deixis.runtime.types import Floats, Progress


class LayerwiseRunner(OnnxRunner):
    """It cuts the decoder's own graphs, and feeds each piece the chunks and the cache that a runner would."""

    provider = f"{CPU}, a layer at a time"

    def _load_decoder(self, bundle: Bundle, flavour: Flavour, threads: int | None) -> None:
        self._bundle, self._flavour, self._sessions = bundle, flavour, []

    def run_all(self, sequences: Sequence[Steps], progress: Progress) -> Floats:
        del self._vision
        rows: list[Arrays] = []
        places: list[tuple[int, Positions]] = []
        ends = []  # Each step's last chunk.
        for steps in sequences:
            prompt = [segment for step in steps for segment in step]
            positions, past = self._positions(prompt, token_count(prompt)), 0
            for step in steps:
                for pieces in chunks(step, self.chunk):
                    rows.append({"embeddings": (joined := join(pieces, self.table))})
                    places.append((past, positions[past : (past := past + len(joined))]))
                ends.append(len(rows) - 1)
        for number, piece in enumerate(self._pieces()):
            progress("Checking the decoder", number, self.shape.layers + 1)
            layer = CachedDecoder(self._load(piece), self.shape)
            for at, place in enumerate(places):
                results = layer.step(rows[at], *place)
                rows[at] = {"embeddings": results["hidden"]} if "hidden" in results else results
            del layer
        return finite(np.concatenate([rows[at]["logits"] for at in ends]), "decoder")

    def _pieces(self) -> Iterator[onnx.ModelProto]:
        """One for each layer, and one for the head."""
        graphs = self._bundle.decoder_graphs(self._flavour)
        graphs |= {HEAD: range(0)} if HEAD in self._bundle.manifest.files else {}
        for name, layers in graphs.items():
            model = onnx.load(self._bundle.path(name), load_external_data=False)
            graph, cached = model.graph, {each for pair in cache_names(layers) for each in pair}
            labels = [each.name for each in graph.value_info if each.name.startswith(f"{CUT}.")]
            cuts = [list(names) for _, names in groupby(labels, lambda label: label.split(".")[1])]
            rows, *shared = (each.name for each in graph.input if each.name not in cached)
            results = [each.name for each in graph.output if each.name not in cached]
            for number, (start, end) in enumerate(pairwise([[rows], *cuts, results])):
                own = cache_names(layers[number : number + 1])
                for node in graph.node if own else ():
                    if node.name == PAST_ROWS:
                        node.input[0] = own[0][0]
                inputs, outputs = [*start, *shared, *(p for p, _ in own)], [*end, *(n for _, n in own)]
                yield Extractor(model).extract_model(inputs, outputs)

    def _load(self, piece: onnx.ModelProto) -> Session:
        options, folder = session_options(None), str(self._bundle.folder)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        options = widening(options) if self._portable else options
        return onnx_runtime().InferenceSession(piece.SerializeToString(), options, providers=[CPU])
