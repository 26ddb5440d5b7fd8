"""Read a clip, and keep only its sampled frames with their hands."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from deixis.runtime.hands.estimator import Estimator
from deixis.runtime.hands.hand import Hand, HandSource, most_confident
from deixis.runtime.hands.keypoints import KeypointFile
from deixis.runtime.hands.pointing import MOTION_SECONDS, Motion, Size
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.sampling import SamplingRule, Span
from deixis.runtime.media.clip import Clip, Frame
from deixis.runtime.media.packets import Unpickable
from deixis.runtime.media.video import Video
from deixis.runtime.types import Picture, Progress, quiet

Source = HandSource | KeypointFile | None

_LEAD_IN, _RESIZERS = 1.0, 2


@dataclass(frozen=True, eq=False)
class SampledFrame:
    """A sampled frame, resized for the model, and its most confident hand before the gate."""

    index: int
    time: float
    picture: Picture
    hand: Hand | None
    size: Size
    """Its width and height before the resize."""
    speed: float = math.inf
    """How fast its hand's aim was moving, if that is known."""


@dataclass(frozen=True)
class SampledClip:
    samples: tuple[SampledFrame, ...]
    duration: float


OnSample = Callable[[SampledFrame], None]
_Sighted = tuple[Hand | None, float]
"""A hand, and its speed."""


def sample_frame(
    frame: Frame, pixels: PixelRule, hand: Hand | None = None, speed: float = math.inf
) -> SampledFrame:
    return SampledFrame(frame.index, frame.time, pixels.resize(frame.picture), hand, frame.size, speed)


def sample_clip(
    clip: Clip,
    sampling: SamplingRule,
    pixels: PixelRule,
    source: Source,
    progress: Progress = quiet,
    tau: float = 0,
    on_sample: OnSample | None = None,
) -> SampledClip:
    return sample_clip_for_each(clip, sampling, pixels, [source], progress, tau=tau, on_sample=on_sample)[0]


def whole_picture(clip: Clip, index: int) -> Picture:
    """Reads one frame again."""
    if isinstance(clip, Video):
        with suppress(Unpickable):
            return next(frame.picture for frame in clip.pick([index]) if frame.index == index)
    return next(frame.picture for frame in clip.frames() if frame.index == index)


def sample_clip_for_each(
    clip: Clip,
    sampling: SamplingRule,
    pixels: PixelRule,
    sources: Sequence[Source],
    progress: Progress = quiet,
    span: Span | None = None,
    tau: float = 0,
    on_sample: OnSample | None = None,
) -> list[SampledClip]:
    """One for each source. A tracker sees more than the samples: it finds hands that single frames miss.

    The user's own sees every frame. A bundle's sees the second before each sample, if it tracks at all, and
    may leave out the joints of hands under `tau`.
    A `span` is sampled as a clip of its own, from its first frame. Keypoints keep the whole clip's times.
    `on_sample` gets all but the last few samples while the reading goes on, still without their hands.
    """
    trackers = [None if isinstance(source, KeypointFile) else source for source in sources]
    lead = max(map(_lead_in, trackers))
    samples: list[tuple[SampledFrame, list[_Sighted]]] = []
    part = None if span is None else _frames_of(clip, span)

    def choose(count: int) -> list[int]:
        return sampling.indices(count) if part is None else [part[at] for at in sampling.indices(len(part))]

    if isinstance(clip, Video) and lead < math.inf:
        with suppress(Unpickable):
            indices = choose(len(times := clip.times()))
            seen = {n for at in indices for n in range(bisect_left(times, times[at] - lead), at + 1)}
            samples, _, duration = _read(
                clip.pick(seen), len(times), indices, pixels, trackers, math.inf, progress, on_sample
            )
    count = clip.expected_frames
    for _ in range(
        0 if samples else 2
    ):  # A second time only if some packets held no frame, or more than one.
        indices = choose(count)
        samples, times, duration = _read(
            clip.frames(), count, indices, pixels, trackers, lead, progress, on_sample
        )
        if len(times) == count:
            break
        count = len(times)
    start, end = 0.0, duration
    if part is not None:
        start, end = times[part.start], times[part.stop] if part.stop < len(times) else duration
    sampled_clips = []
    for number, source in enumerate(sources):
        sighted = [tracked[number] for _, tracked in samples]
        if isinstance(source, KeypointFile):
            matched = source.match(times, duration, clip.timed)
            sighted = [(matched[s.index], _speed(matched, times, s)) for s, _ in samples]
        elif isinstance(source, Estimator):
            sighted = _finished(source, sighted, tau)
        taken = tuple(
            replace(sample, hand=hand, speed=speed, time=sample.time - start)
            for (sample, _), (hand, speed) in zip(samples, sighted, strict=True)
        )
        sampled_clips.append(SampledClip(taken, round(end - start, 6)))
    return sampled_clips


def _lead_in(tracker: HandSource | None) -> float:
    """The seconds before a sample that it needs to see."""
    return 0 if tracker is None else _LEAD_IN * tracker.tracks if isinstance(tracker, Estimator) else math.inf


def _speed(hands: Sequence[Hand | None], times: Sequence[float], sample: SampledFrame) -> float:
    motion, first = Motion(), max(bisect_right(times, sample.time - MOTION_SECONDS) - 1, 0)
    return [
        motion.speed(times[at], hands[at], sample.size)
        for at in range(min(first, sample.index), sample.index + 1)
    ][-1]


def _finished(estimator: Estimator, sighted: list[_Sighted], tau: float) -> list[_Sighted]:
    wanted = {at: hand for at, (hand, _) in enumerate(sighted) if hand and hand.confidence >= tau}
    done = dict(zip(wanted, estimator.finish(list(wanted.values())), strict=True))
    return [(done.get(at, hand), speed) for at, (hand, speed) in enumerate(sighted)]


def _frames_of(clip: Clip, span: Span) -> range:
    frames: Iterable[Frame] = clip.frames()
    times = None
    if isinstance(clip, Video):
        with suppress(Unpickable):
            times, frames = clip.times(), list(clip.pick(()))
    seen = [(frame.time, frame.duration) for frame in frames]
    return span.frames(times or [time for time, _ in seen], sum(seen[-1]), clip.path)


def _read(
    frames: Iterable[Frame],
    count: int,
    indices: Sequence[int],
    pixels: PixelRule,
    trackers: Sequence[HandSource | None],
    lead: float,
    progress: Progress,
    on_sample: OnSample | None,
) -> tuple[list[tuple[SampledFrame, list[_Sighted]]], list[float], float]:
    """The samples with each tracker's hand, the times of `frames`, and the clip's duration.

    The trackers see only the frames within `lead` seconds before a sample.
    """
    times, taken = list[float](), list[tuple[Future[SampledFrame], list[_Sighted]]]()
    motions = [Motion() for _ in trackers]

    def sight(frame: Frame, tracker: HandSource | None, motion: Motion) -> _Sighted:
        if tracker is None:
            return None, math.inf
        hand = most_confident(
            tracker.glance(frame) if isinstance(tracker, Estimator) else tracker.detect(frame)
        )
        return hand, motion.speed(frame.time, hand, frame.size if hand else (1, 1))

    with ThreadPoolExecutor(_RESIZERS) as resizers:
        for frame in frames:
            times.append(frame.time)
            ahead = (
                indices[at] - frame.index
                if (at := bisect_left(indices, frame.index)) < len(indices)
                else None
            )
            if lead == math.inf or ahead == 0 or (lead and ahead and ahead * frame.duration <= lead):
                hands = [sight(frame, *each) for each in zip(trackers, motions, strict=True)]
            if ahead == 0:
                frame.picture  # noqa: B018 (A clip's converter is for one thread.)
                earlier = taken[-_RESIZERS - 1][0].result() if len(taken) > _RESIZERS else None
                taken.append((resizers.submit(sample_frame, frame, pixels), hands))
                if earlier and on_sample:
                    on_sample(earlier)
            progress("Reading frames", frame.index + 1, count)
    return [(sample.result(), hands) for sample, hands in taken], times, round(frame.time + frame.duration, 6)
