"""Which frames of the video a sample holds, and how they were resized and normalised."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import get_args

import cv2
import numpy as np

from deixis.parity.match.findings import Changes, Finding
from deixis.runtime.hands.keypoints import KeypointFile
from deixis.runtime.inputs.pixels import Filter, PixelRule
from deixis.runtime.inputs.sampled_clip import SampledClip, sample_clip
from deixis.runtime.inputs.sampling import MAX_FRAMES, SamplingRule, Spacing
from deixis.runtime.media.clip import Clip
from deixis.runtime.types import Floats

TOLERANCE = 1.0
"""In levels of 255, as a root mean square. Libraries round a resize differently, and bf16 rounds too."""
_RECOGNISABLE, _THUMBNAIL = 12, (48, 48)
_STATISTICS = (
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
)
"""SigLIP's, ImageNet's, CLIP's, and none."""


class _Chosen(SamplingRule):
    """Frames that no spacing gives."""

    chosen: tuple[int, ...]

    def indices(self, total: int) -> list[int]:
        return sorted(set(self.chosen))


View = Callable[[SamplingRule, PixelRule], SampledClip]


def compare_pictures(
    theirs: Floats, clip: Clip, keypoints: KeypointFile | None, sampling: SamplingRule, pixels: PixelRule
) -> tuple[Finding, Finding, SampledClip]:
    """The findings on the frames and on the pixels, and the frames that come nearest to the sample's."""

    @cache
    def view(rule: SamplingRule, resize: PixelRule) -> SampledClip:
        sampled = sample_clip(clip, rule, resize, keypoints)
        if not isinstance(rule, _Chosen):
            return sampled
        by_index = {sample.index: sample for sample in sampled.samples}
        return replace(sampled, samples=tuple(by_index[index] for index in rule.chosen))

    if theirs.shape[2:] != pixels.shape[:2]:
        size = f"The sample's frames are {theirs.shape[3]}×{theirs.shape[2]}, and the model's config says"
        return (
            Finding("frames", "unchecked", "Frames of another size can't be compared."),
            Finding("pixels", "differs", f"{size} {pixels.size}×{pixels.shape[0]}."),
            view(sampling.with_frames(min(len(theirs), MAX_FRAMES)), pixels),
        )
    frames, sampling = _compare_frames(theirs, clip, view, sampling, pixels)
    if frames.status == "differs" and _distance(theirs, view(sampling, pixels)) > _RECOGNISABLE:
        return frames, Finding("pixels", "unchecked", "They need the same frames."), view(sampling, pixels)
    found, pixels = _compare_pixels(theirs, lambda rule: view(sampling, rule), pixels)
    return frames, found, view(sampling, pixels)


def _compare_frames(
    theirs: Floats, clip: Clip, view: View, given: SamplingRule, pixels: PixelRule
) -> tuple[Finding, SamplingRule]:
    @cache
    def distance(rule: SamplingRule) -> float:
        return min(_distance(each, view(rule, pixels)) for each in (theirs, theirs[:, ::-1]))

    ours = _indices(view(given, pixels))
    rule = given if len(ours) == len(theirs) else given.with_frames(min(len(theirs), MAX_FRAMES))
    others = [SamplingRule(frames=rule.frames, spacing=spacing) for spacing in get_args(Spacing)]
    if _clearly_nearer(distance(best := min(others, key=distance)), distance(rule)):
        rule = best
    if distance(rule) > TOLERANCE / 2:
        nearest = _Chosen(chosen=_nearest_frames(theirs, clip))
        if distance(nearest) < min(distance(rule) / 2, _RECOGNISABLE):
            message = f"The sample holds frames {_listed(nearest.chosen)}, which no spacing gives."
            return Finding("frames", "differs", f"{message} deixis takes {_listed(ours)}."), nearest
        if distance(rule) > _RECOGNISABLE:
            message = (
                f"The sample's {len(theirs)} pictures are not whole frames of this video. They may be "
                "cropped, padded, tiled or augmented, or of another video. deixis stretches each frame to "
                "one size."
            )
            return Finding("frames", "differs", message), nearest
    changes = {key: value for key, value in rule if value != getattr(given, key)}
    if not changes:
        return Finding("frames", "same", f"Both take frames {_listed(ours)}."), rule
    message = (
        f"The sample holds frames {_listed(_indices(view(rule, pixels)))}, and deixis takes {_listed(ours)}."
    )
    return Finding("frames", "mended", message, changes), rule


def _compare_pixels(
    theirs: Floats, view: Callable[[PixelRule], SampledClip], given: PixelRule
) -> tuple[Finding, PixelRule]:
    @cache
    def distance(rule: PixelRule) -> float:
        return _distance(theirs, view(rule))

    def error(rule: PixelRule) -> float:
        """In levels, with the rule's own statistics."""
        ours = np.stack([rule.normalise(sample.picture) for sample in view(resized).samples])
        return 255 * float(
            np.sqrt((((ours - theirs) * np.array(rule.std, np.float32)[:, None, None]) ** 2).mean())
        )

    if _distance(theirs[:, ::-1], view(given)) < distance(given) / 4:
        return Finding("pixels", "differs", "The sample's channels are in the order BGR, not RGB."), given
    resized, edges = given, [given.size, 1024, 1456, 1536, 2048] if given.longest_edge else []
    for key, values in (("filter", get_args(Filter)), ("longest_edge", edges)):
        rules = [resized.model_copy(update={key: value}) for value in values]
        if distance(resized) > TOLERANCE / 2 and rules:
            best = min(rules, key=distance)
            resized = best if _clearly_nearer(distance(best), distance(resized)) else resized
    if distance(resized) > TOLERANCE:
        message = (
            f"The frames are resized in another way: they differ by {distance(resized):.1f} levels of 255."
        )
        return Finding("pixels", "differs", message), given
    slope, offset, _ = _fit(theirs, view(resized))
    fitted = [tuple(np.round(each / 255, 4).tolist()) for each in (offset, np.maximum(slope, 0.1))]
    rules = [resized.model_copy(update={"mean": mean, "std": std}) for mean, std in (*_STATISTICS, fitted)]
    rule = next((each for each in (resized, *rules) if error(each) <= TOLERANCE), None)
    if rule is None:
        return Finding("pixels", "differs", "No mean and deviation give the sample's values."), given
    changes: Changes = {key: value for key, value in rule if value != getattr(given, key)}
    if not changes:
        return Finding("pixels", "same", f"They differ by {error(rule):.2f} levels of 255."), rule
    words = {"filter": "resize filter", "longest_edge": "first resize", "mean": "mean", "std": "deviation"}
    parts = (
        f"Its {words[key]} is {value}, where deixis has {getattr(given, key)}."
        for key, value in changes.items()
    )
    return Finding(
        "pixels", "mended", f"The sample's pixels are made otherwise. {' '.join(parts)}", changes
    ), rule


def _clearly_nearer(new: float, old: float) -> bool:
    return new < 0.7 * old - 0.02


def _fit(theirs: Floats, sampled: SampledClip) -> tuple[Floats, Floats, float]:
    """For each channel, the line from their values to our levels; and how far the levels lie from it."""
    ours = np.stack([sample.picture for sample in sampled.samples])
    lines, squares = [], 0.0
    for channel in range(3):
        x, y = theirs[:, channel].ravel().astype(np.float64), ours[..., channel].ravel().astype(np.float64)
        slope = max(float((x - x.mean()) @ y) / max(x.var() * x.size, 1e-12), 0)
        lines.append((slope, offset := y.mean() - slope * x.mean()))
        squares += float(((slope * x + offset - y) ** 2).mean()) / 3
    slopes, offsets = np.array(lines, np.float32).T
    return slopes, offsets, squares**0.5


def _distance(theirs: Floats, sampled: SampledClip) -> float:
    """In levels of 255, whatever their mean and deviation."""
    return _fit(theirs, sampled)[2] if len(sampled.samples) == len(theirs) else np.inf


def _nearest_frames(theirs: Floats, clip: Clip) -> tuple[int, ...]:
    def outline(picture: np.ndarray) -> Floats:
        small = cv2.resize(picture.astype(np.float32), _THUMBNAIL, interpolation=cv2.INTER_AREA)
        return ((small - small.mean((0, 1))) / (small.std((0, 1)) + 1e-6)).ravel()

    wanted = np.stack([outline(each.transpose(1, 2, 0)) for each in theirs])
    return tuple(np.argmax([wanted @ outline(frame.picture) for frame in clip.frames()], 0).tolist())


def _indices(sampled: SampledClip) -> list[int]:
    return [sample.index for sample in sampled.samples]


def _listed(indices: Sequence[int]) -> str:
    shown = ", ".join(map(str, indices[:8]))
    return shown if len(indices) <= 8 else f"{shown} … {indices[-1]} ({len(indices)} in all)"
