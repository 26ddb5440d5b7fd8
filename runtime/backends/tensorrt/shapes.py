"""The optimization profiles of each of a bundle's engines."""

from collections.abc import Sequence

from deixis.devices.memory import HAND_BATCH
from deixis.runtime.backends.gpu.program import Dims
from deixis.runtime.backends.graph_inputs import cache_names, padded
from deixis.runtime.bundle.files import ADAPTER, HEAD, VISION, Bundle
from deixis.runtime.bundle.manifest import Manifest
from deixis.runtime.hands.hand import JOINTS
from deixis.runtime.hands.registry import hand_graphs

Profile = dict[str, tuple[Dims, Dims, Dims]]
"""Each input's smallest, usual and largest shape."""

PREFILL, DECODE = 0, 1


def profiles_of(bundle: Bundle, graph: str) -> list[Profile]:
    """A graph of fixed shapes has none, and up to bundle format 3 that is all but the decoder."""
    manifest, parts = bundle.manifest, bundle.decoder_graphs("portable")
    if graph in parts:
        return [_decoder_profile(manifest, parts[graph], new) for new in (manifest.shape.chunk, 1)]
    batch = manifest.shape.batch
    batched: dict[str, tuple[str, Dims, Dims]] = {
        VISION: ("frames", (1, batch, batch), manifest.pixels.shape),
        ADAPTER: ("joints", (1, HAND_BATCH, HAND_BATCH), (JOINTS, 3)),
        HEAD: ("embeddings", (1, 1, 2), (manifest.shape.width,)),
    }
    for each in (each for each in hand_graphs(bundle) if each.batch > 1):
        batched[each.name] = ("image", (1, each.batch, each.batch), (each.height, each.width, 3))
    if graph not in batched or not manifest.decoder_parts:
        return []
    name, (low, usual, high), entry = batched[graph]
    return [{name: ((low, *entry), (usual, *entry), (high, *entry))}]


def _decoder_profile(manifest: Manifest, layers: Sequence[int], new: int) -> Profile:
    """It allows two tokens at least: for exactly one, TensorRT stores each fp16 or fp8 matrix twice."""
    shape = manifest.shape

    def shapes(new: int, past: int) -> dict[str, Dims]:
        cache = {name: (past, shape.kv_heads, shape.head_size) for name, _ in cache_names(layers)}
        mask = {} if manifest.decoder_parts else {"mask": (new, past + new)}
        positions = (new, 3) if shape.position_grid else (new,)
        return {"embeddings": (new, shape.row_width(layers[0])), "positions": positions, **mask, **cache}

    points = (1, padded(0)), (new, padded(shape.context // 2)), (max(new, 2), padded(shape.context))
    low, usual, high = (shapes(*point) for point in points)
    return {name: (low[name], usual[name], high[name]) for name in low}
