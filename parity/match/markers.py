"""A sample's token ids, with its placeholders for frames and hands found, and as text."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from tokenizers import Tokenizer

from deixis.errors import InputError
from deixis.models.families.architecture import Architecture, VisionSpec
from deixis.parity.match.findings import Inexpressible
from deixis.runtime.inputs.pixels import in_groups
from deixis.runtime.inputs.prompt import HAND, VISUAL, Ids

VIDEO_END = "«the video's end»"
_LLAVAS_PLACEHOLDER = -200
_END = -3


@dataclass(frozen=True)
class Gap:
    """The text after a frame, up to its first hand token if it has one, and the text after its last."""

    text: str
    after_hand: str | None


def mark_frames(ids: Ids, architecture: Architecture, hands: Sequence[bool]) -> Ids:
    """Puts `VISUAL` where the sample has its placeholder. That may stand for the `hands` too."""
    each, ending = architecture.vision.tokens, [_END] * len(architecture.prompt.video_end)
    frames = len(groups := in_groups(hands, architecture.vision.group))
    plain = [VISUAL] * (frames * each) + ending
    with_hands = [mark for group in groups for mark in [VISUAL] * each + [HAND] * sum(group)] + ending
    if (count := int((ids == _LLAVAS_PLACEHOLDER).sum())) in (1, frames):  # The model itself expands these.
        repeats = np.where(ids == _LLAVAS_PLACEHOLDER, frames * each // count, 1)
        repeats[np.flatnonzero(ids == _LLAVAS_PLACEHOLDER)[-1]] += len(ending)
        ids = np.repeat(ids, repeats)
    repeated = ids[1:][ids[1:] == ids[:-1]].tolist()
    [(placeholder, _)] = Counter(repeated or [0]).most_common(1)
    for marks in (plain, with_hands):
        if (count := int((ids == placeholder).sum())) == len(marks):
            marked = np.where((ids < 0) & (ids >= _END), ids + _LLAVAS_PLACEHOLDER, ids)
            marked[ids == placeholder] = marks
            return marked
    raise Inexpressible(
        f"The sample has {count:,} visual tokens, and deixis makes {len(plain):,} of its {len(hands)} frames."
    )


def mark_hands(
    ids: Ids, vision: VisionSpec, expected: Sequence[bool], possible: Collection[int], given: int | None
) -> tuple[Ids, list[bool]]:
    """Puts `HAND` where the sample has its placeholder, and says which frames have one.

    That is the `given` id, or else a `possible` or negative one that follows some frames once each.
    """
    picture = (np.cumsum(ids == VISUAL) - 1) // vision.tokens

    def pattern(token: int) -> list[bool] | None:
        """Which frame of a pair a lone hand belongs to is taken from `expected`."""
        after, found = Counter(picture[ids == token].tolist()), list[bool]()
        for number, group in enumerate(in_groups(expected, vision.group)):
            found += group if sum(group) == after[number] else [n < after[number] for n in range(len(group))]
        return found if sum(found) == after.total() > 0 else None

    if given is None and HAND not in ids:
        tokens = [t for t in dict.fromkeys(ids.tolist()) if (t in possible or t < _END) and pattern(t)]
        # A token that follows only the last frame is more likely part of the question.
        fitting = [t for t in tokens if pattern(t) == expected] or [
            t for t in tokens if any((pattern(t) or [])[:-1])
        ]
        if len(fitting) not in (0, 1, 3):
            raise InputError(
                f"Any of the ids {fitting} could stand for a hand token in the sample. Save the right one in "
                "it as hand_token_id."
            )
        given = fitting[len(fitting) // 2] if fitting else None  # Of three, the others open and close it.
    marked = ids if given is None else np.where(ids == given, HAND, ids)
    if (ids := marked).min(initial=0) < _END or (HAND in ids and not pattern(HAND)):
        raise Inexpressible(
            "The sample has placeholders other than one for each frame and one after it for its hand."
        )
    return ids, pattern(HAND) or [False] * len(expected)


def as_marked(ids: Ids, architecture: Architecture) -> Ids:
    """deixis's own prompt, in the terms of a marked sample."""
    return np.where(np.isin(ids, architecture.prompt.video_end), _END, ids)


def split_text(ids: Ids, each: int, tokenizer: Tokenizer) -> tuple[str, list[Gap]]:
    """The text before the first frame, and that after each frame."""
    visual = np.flatnonzero(ids == VISUAL)
    starts, ends = visual[::each], visual[each - 1 :: each] + 1
    if (ends - starts != each).any():
        raise Inexpressible("The sample has text among the visual tokens of one frame.")
    gaps = []
    for between in (ids[end:start] for end, start in zip(ends, [*starts[1:], len(ids)], strict=True)):
        parts = [
            as_text(part[part != HAND], tokenizer)
            for part in np.split(between, np.flatnonzero(between == HAND))
        ]
        gaps.append(Gap(parts[0], parts[-1] if len(parts) > 1 else None))
    return as_text(ids[: starts[0]], tokenizer), gaps


def as_text(ids: Ids, tokenizer: Tokenizer) -> str:
    """Each run of plain tokens is decoded alone, as it was encoded."""
    special = {n: token.content for n, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    special |= {HAND: "«hand token»", _END: VIDEO_END}
    pieces = []
    for kind, run in groupby(ids.tolist(), lambda token: token if token < 0 or token in special else None):
        tokens = list(run)
        if kind is None:
            pieces.append(tokenizer.decode(tokens, skip_special_tokens=False))
        else:
            pieces.append(
                f"«{len(tokens)} visual tokens»"
                if kind == VISUAL
                else special.get(kind, f"«{kind}»") * len(tokens)
            )
    return "".join(pieces)
