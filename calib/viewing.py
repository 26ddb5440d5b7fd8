"""The frames and hands that each question of a set is about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from deixis.calib.items import Item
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

    def view(self, items: Sequence[Item]) -> list[Footage]:
        """For questions about one video, which is decoded once."""
        files = list(dict.fromkeys(item.keypoints for item in items))
        sources = [self._source(file) for file in files]
        footages = read_footages(open_clip(items[0].video), self.sampling, self.pixels, sources)
        return [footages[files.index(item.keypoints)] for item in items]

    def _source(self, file: Path | None) -> HandSource | KeypointFile | None:
        return self.estimator() if file is None else read_keypoints(file, self.convention)
