"""Read a clip once, and keep only its sampled frames with their hands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from deixis.runtime.hands.hand import Hand, HandSource, most_confident
from deixis.runtime.hands.keypoints import KeypointFile
from deixis.runtime.media.clip import Clip, Frame
from deixis.runtime.pixels import PixelRule
from deixis.runtime.sampling import SamplingRule
from deixis.runtime.types import Picture, Progress, quiet

Source = HandSource | KeypointFile | None


@dataclass(frozen=True, eq=False)
class Shot:
    """A sampled frame, resized for the model, and its most confident hand before the gate."""

    index: int
    time: float
    picture: Picture
    hand: Hand | None
    size: tuple[int, int]
    """Its width and height before the resize."""


@dataclass(frozen=True)
class Footage:
    shots: tuple[Shot, ...]
    duration: float


def take_shot(frame: Frame, pixels: PixelRule, hand: Hand | None = None) -> Shot:
    height, width = frame.picture.shape[:2]
    return Shot(frame.index, frame.time, pixels.resize(frame.picture), hand, (width, height))


def read_footage(
    clip: Clip, sampling: SamplingRule, pixels: PixelRule, source: Source, progress: Progress = quiet
) -> Footage:
    return read_footages(clip, sampling, pixels, [source], progress)[0]


def read_footages(
    clip: Clip,
    sampling: SamplingRule,
    pixels: PixelRule,
    sources: Sequence[Source],
    progress: Progress = quiet,
) -> list[Footage]:
    """One for each source. A tracker sees every frame, since tracking finds hands that single frames miss."""
    wanted = set(sampling.indices(clip.expected_frames))
    pictures: dict[int, Shot] = {}
    times: list[float] = []
    tracked: list[list[Hand | None]] = [[] for _ in sources]
    for frame in clip.frames():
        times.append(frame.time)
        for source, hands in zip(sources, tracked, strict=True):
            found = () if source is None or isinstance(source, KeypointFile) else source.detect(frame)
            hands.append(most_confident(found))
        if frame.index in wanted:
            pictures[frame.index] = take_shot(frame, pixels)
        progress("Reading frames", len(times), clip.expected_frames)
    duration = round(frame.time + frame.duration, 6)

    indices = sampling.indices(len(times))
    if missing := set(indices) - pictures.keys():  # Some packets held no frame, or more than one.
        pictures |= {f.index: take_shot(f, pixels) for f in clip.frames() if f.index in missing}
    matched = (
        source.match(times, duration, clip.timed) if isinstance(source, KeypointFile) else hands
        for source, hands in zip(sources, tracked, strict=True)
    )
    return [
        Footage(tuple(replace(pictures[i], hand=hands[i]) for i in indices), duration) for hands in matched
    ]
