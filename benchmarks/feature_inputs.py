"""Inputs of any size for `features.py`, made from one real clip and kept in a folder."""

from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np
from PIL import Image

from deixis.calib.datasets.questions import read_questions
from deixis.calib.synth import QUESTIONS, synthesize
from deixis.calib.synth.gestures import point_at
from deixis.runtime.hands.keypoints import format_line
from deixis.runtime.hands.overlay import open_sink
from deixis.runtime.media.opening import open_clip
from deixis.runtime.system.atomic import new_folder

FPS = 30


class Inputs:
    def __init__(self, clip: Path, folder: Path) -> None:
        self._clip, self._folder = clip, folder
        folder.mkdir(parents=True, exist_ok=True)

    def pictures(self, number: int) -> Iterator[np.ndarray]:
        """The clip over and over. Each turn is moved a little, so that no two pictures are equal."""
        turns = (
            np.roll(frame.picture, turn, 1) for turn in count() for frame in open_clip(self._clip).frames()
        )
        return islice(turns, number)

    def video(self, frames: int) -> Path:
        if not (path := self._folder / f"{frames}.mp4").exists():
            with open_sink(path, frames) as sink:
                for number, picture in enumerate(self.pictures(frames)):
                    sink(picture, number / FPS)
        return path

    def folder(self, frames: int) -> Path:
        if not (path := self._folder / f"{frames} frames").exists():
            with new_folder(path) as partial:
                for number, picture in enumerate(self.pictures(frames)):
                    Image.fromarray(picture).save(partial / f"{number}.jpg")
        return path

    def photo(self, megapixels: float) -> Path:
        if not (path := self._folder / f"{megapixels} megapixels.jpg").exists():
            image = Image.fromarray(next(self.pictures(1)))
            scale = (1e6 * megapixels / image.width / image.height) ** 0.5
            image.resize((round(scale * image.width), round(scale * image.height))).save(path, quality=90)
        return path

    def keypoints(self, frames: int) -> Path:
        if not (path := self._folder / f"{frames}.jsonl").exists():
            hand = point_at(np.random.default_rng(0), np.array([300, 100]), 0.9, "wrist")
            path.write_text("".join(format_line(n / FPS, hand, "wrist") for n in range(frames)))
        return path

    def questions(self, number: int) -> Path:
        if not (path := self._folder / f"{number} questions" / QUESTIONS).exists():
            synthesize(path.parent, questions=number, seed=number)
        return path

    def videos_in(self, questions: int) -> int:
        return len(read_questions(self.questions(questions)).by_video)
