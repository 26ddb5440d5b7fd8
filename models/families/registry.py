"""From a checkpoint to its family."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from huggingface_hub.errors import StrictDataclassError
from pydantic import ValidationError

from deixis.errors import InputError, explain, first_line
from deixis.models.checkpoint.hint import Hint
from deixis.models.checkpoint.locate import Checkpoint, Weights, find_checkpoint
from deixis.models.families import internvl, onevision, qwen3_vl, smolvlm, vlm4hoi
from deixis.models.families.architecture import Architecture, Network


class Family(Protocol):
    def network(self, checkpoint: Checkpoint, hint: Hint) -> Network:
        """Needs no tokenizer, and fetches no weights."""

    def describe(self, checkpoint: Checkpoint, hint: Hint) -> Architecture: ...

    def weights(self, checkpoint: Checkpoint) -> Weights: ...


FAMILIES: dict[str, Family] = {
    "smolvlm": smolvlm,
    "internvl": internvl,
    "internvl_chat": internvl,
    "llava_onevision": onevision,
    "llava_qwen": onevision,
    "qwen3_vl": qwen3_vl,
    "vlm4hoi": vlm4hoi,
}
"""By `model_type`."""
_RECURRENT = "Qwen3.5, most of whose layers are recurrent, so its cache can't be cut back to the frames"
_REFUSED = {
    "qwen3_vl_moe": "Qwen3-VL's variant MoE, a mixture of experts",
    "qwen3_5": _RECURRENT,
    "qwen3_5_moe": _RECURRENT,
    "internvl_flash": "InternVL3.5's variant Flash, which chooses how many tokens each frame gets",
}


def open_checkpoint(model: str | Path, adapter: Path | None, revision: str | None = None) -> Checkpoint:
    return replace(vlm4hoi.gather(Path(model)) or find_checkpoint(model, revision), adapter=adapter)


@contextmanager
def family_of(checkpoint: Checkpoint, hint: Hint) -> Iterator[Family]:
    """Within it, an unusable config is an `InputError`."""
    kind = str(checkpoint.config.get("model_type"))
    original = checkpoint.config.get("architectures") == [onevision.ORIGINAL_CLASS]
    # LLaVA's FAQ advises changing the model_type to qwen2.
    if (kind == "llava" and original) or (kind == "qwen2" and "mm_vision_tower" in checkpoint.config):
        kind = "llava_qwen"
    if kind in _REFUSED:
        raise InputError(f"{checkpoint.name} is {_REFUSED[kind]}. Use a dense Qwen3-VL or InternVL3.5.")
    if kind not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} has the architecture {kind!r}, which deixis doesn't know. It exports "
            "SmolVLM2, InternVL3 and 3.5, Qwen3-VL, LLaVA-OneVision and VLM4HOI; see docs/checkpoints.md."
        )
    if (hint.pooling or hint.newline) and FAMILIES[kind] is not onevision:
        raise InputError("pooling and newline in hint.json are for LLaVA-OneVision. Remove them.")
    if hint.resolution and FAMILIES[kind] is not qwen3_vl:
        raise InputError("resolution in hint.json is for Qwen3-VL. This model has one size, so remove it.")
    try:
        yield FAMILIES[kind]
    except ValidationError as error:
        raise InputError(f"hint.json or a config of the model is not usable: {explain(error)}.") from error
    except KeyError as error:
        raise InputError(f"The config of {checkpoint.name} lacks {error}.") from error
    except (StrictDataclassError, ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"The config of {checkpoint.name} is not usable: {first_line(error)}.") from error
