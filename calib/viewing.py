"""The frames and hands that each question of a set is about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from deixis.runtime.hands.hand import Convention, HandSource
from deixis.runtime.hands.keypoints import KeypointFile, read_keypoints
from deixis.runtime.media.opening import open_clip
from deixis.runtime.pixels import PixelRule
from deixis.runtime.sampling import SamplingRule
from deixis.runtime.shots import Footage, read_footages


@dataclass(frozen=True)
class Viewer:
    """`estimator` is called only if a question has no keypoint file. It may give None: no hands."""

    sampling: SamplingRule
    pixels: PixelRule
    convention: Convention
    estimator: Callable[[], HandSource | None]

    def view(self, video: Path, keypoints: Sequence[Path | None]) -> list[Footage]:
        """One for each question's keypoint file. The video is decoded once."""
        files = list(dict.fromkeys(keypoints))
        sources = [self._source(file) for file in files]
        footages = read_footages(open_clip(video), self.sampling, self.pixels, sources)
        return [footages[files.index(file)] for file in keypoints]

    def _source(self, file: Path | None) -> HandSource | KeypointFile | None:
        return self.estimator() if file is None else read_keypoints(file, self.convention)
