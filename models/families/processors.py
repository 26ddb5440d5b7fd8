"""The pixel rule of a model that stretches each frame to one size, when its processor configs disagree.

transformers' video processors have defaults of their own, which leak into the checkpoints that it saves.
So the size comes from the model, and the statistics from the image processor or else the training code.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deixis.models.checkpoint.files import read_json
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.locate import Checkpoint
from deixis.runtime.inputs.pixels import PixelRule


def stretched_pixels(
    checkpoint: Checkpoint, hint: Hint, size: int, mean: Sequence[float], std: Sequence[float], **more: int
) -> tuple[PixelRule, tuple[str, ...]]:
    """`mean` and `std` are the training code's. Also returns a note for each disagreement."""
    configs = {kind: _settings(checkpoint, kind) for kind in ("image", "video")}
    image = configs["image"]
    own = {"mean": image.get("image_mean", mean), "std": image.get("image_std", std)}
    rule, notes = hint.settle(PixelRule, size=size, filter="bicubic", **own, **more), []
    for kind, settings in configs.items():
        sides = settings.get("size")
        if (side := sides.get("height", size) if isinstance(sides, dict) else sides or size) != size:
            notes.append(f"The {kind} processor's size is {side}. Took {size}, from config.json.")
        if settings.get("resample", 3) != 3:
            notes.append(f"The {kind} processor's resize is not bicubic. Took bicubic, as the model's own.")
    for key in ("mean", "std"):
        taken, other = getattr(rule, key), configs["video"].get(f"image_{key}")
        if getattr(hint, key) is None and other is not None and not np.allclose(taken, other):
            origin = "the image processor" if f"image_{key}" in image else "the training code"
            notes.append(
                f"The video processor's {key} is {other}. Took {list(taken)}, from {origin}; "
                f"{key} in hint.json sets another."
            )
    return rule, tuple(notes)


def _settings(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    nested = checkpoint.folder / "processor_config.json"
    own = checkpoint.folder / f"{'video_' * (kind == 'video')}preprocessor_config.json"
    settings = read_json(nested).get(f"{kind}_processor") if nested.exists() else None
    return settings or (read_json(own) if own.exists() else {})
