"""Checkpoint layouts: how a trainer spells the tensors of the transformers model."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from deixis.errors import InputError
from deixis.models.files import Tensors, some

Spelling = Sequence[tuple[str, str]]
"""Substitutions, in order, from a tensor's name in the transformers model to its name in a file.

If q, k and v come out as one name, they are that tensor's thirds.
"""

Shapes = Mapping[str, tuple[int, ...]]

SAME: Spelling = ()
LLAVA_ON_DISK: Spelling = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.", ""),
)
"""What `save_pretrained` writes for InternVL and LLaVA-OneVision."""

_PEFT = re.compile(r"(?<![^.])base_model\.model\.|\.base_layer(?=\.)|\.default(?=\.weight$|$)")


def unwrapped(tensors: Tensors) -> Tensors:
    """Without the parts that PEFT's wrappers add to a name."""
    plain = {_PEFT.sub("", name): tensor for name, tensor in tensors.items()}
    if twice := {each.name for each in tensors.values()} - {each.name for each in plain.values()}:
        raise InputError(f"{some(twice)} is stored twice, with and without PEFT's prefix. Remove one.")
    return plain


def spell(names: Iterable[str], spelling: Spelling) -> dict[str, list[str]]:
    """From each name in a file to the transformers names that it holds."""
    held: dict[str, list[str]] = {}
    for name in names:
        spelled = name
        for pattern, replacement in spelling:
            spelled = re.sub(pattern, replacement, spelled)
        held.setdefault(spelled, []).append(name)
    return {
        spelled: sorted(parts, key=lambda name: (".q_proj." not in name, name))
        for spelled, parts in held.items()
    }


def best_spelling(names: Collection[str], spellings: Sequence[Spelling], found: Iterable[str]) -> Spelling:
    """The first of those that explain the most of `found`."""
    stored = set(found)
    return max(spellings, key=lambda spelling: len(spell(names, spelling).keys() & stored))


def joined_shape(shapes: Shapes, parts: Sequence[str]) -> tuple[int, ...]:
    rows, *rest = shapes[parts[0]]
    return (rows * len(parts), *rest)


def place(tensors: Tensors, shapes: Shapes, spelling: Spelling, where: object, mend: str) -> Tensors:
    """Under their transformers names. A stray or misshapen tensor is named."""
    held = spell(shapes, spelling)
    if stray := [tensor.name for name, tensor in tensors.items() if name not in held]:
        raise InputError(f"{where} holds {some(stray)}, for which the model's config has no layer. {mend}")
    placed: Tensors = {}
    for name, tensor in tensors.items():
        if tensor.shape != (shape := joined_shape(shapes, held[name])):
            raise InputError(
                f"{tensor.name} in {where} has shape {tensor.shape}, and the config says {shape}. {mend}"
            )
        placed |= {part: tensor.part(at, len(held[name])) for at, part in enumerate(held[name])}
    return placed
