"""A photo, or a folder of frames."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from deixis.errors import InputError, first_line
from deixis.runtime.media.clip import MAX_PIXELS, Frame, check_size
from deixis.runtime.types import Picture

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "PPM", "GIF"]


class Stills:
    """With no `fps`, the pictures are taken to be a second apart. A lone photo has no duration."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path = path
        self._files = list_frames(path) if path.is_dir() else [path]
        self._fps = fps or 1.0
        self.expected_frames = len(self._files)
        self.timed = fps is not None or not path.is_dir()

    def frames(self) -> Iterator[Frame]:
        duration = 1 / self._fps if self.path.is_dir() else 0.0
        for index, file in enumerate(self._files):
            yield Frame(index, index / self._fps, duration, partial(read_photo, file))


def is_photo(path: Path) -> bool:
    """Animated PNGs and the like are videos. A phone's JPEG with a depth map inside is a photo."""
    if path.suffix.lower() not in SUFFIXES:
        return False
    with _opened(path) as image:
        return image.format in ("MPO", "TIFF") or not getattr(image, "is_animated", False)


def read_photo(path: Path | BinaryIO, max_pixels: int = MAX_PIXELS) -> Picture:
    """Turned by its EXIF tag, and laid on white where it is transparent."""
    with _opened(path, max_pixels) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


@contextmanager
def _opened(path: Path | BinaryIO, max_pixels: int = MAX_PIXELS) -> Iterator[Image.Image]:
    name = path if isinstance(path, Path) else "that was sent"
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=[each for each in _FORMATS if each in Image.OPEN])
        with image:
            check_size(f"The picture {name}", *image.size, max_pixels)
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Can't read the picture {name}: {first_line(error)}. Copy it again, or save it as JPEG or PNG."
        ) from error


def list_frames(folder: Path) -> list[Path]:
    files = [f for f in folder.iterdir() if f.suffix.lower() in SUFFIXES and not f.name.startswith(".")]
    if not files:
        raise InputError(f"{folder} holds no pictures. Name a video, a photo, or a folder of JPEGs or PNGs.")
    if all(re.fullmatch(r"\D*\d+\.\d+", file.stem) for file in files):  # Named by time: 0.25 before 0.5.
        return sorted(files, key=lambda file: _natural_key(file.stem, r"(\d+\.\d+)"))
    return sorted(files, key=lambda file: _natural_key(file.stem, r"(\d+)"))


def _natural_key(name: str, number: str) -> list[str | float]:
    parts = re.split(number, name.lower())
    return [*((float(p) if "." in p else int(p)) if at % 2 else p for at, p in enumerate(parts))]
