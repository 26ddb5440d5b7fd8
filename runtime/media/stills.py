"""A photo, a folder of frames, or an animated WebP."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener

from deixis.errors import InputError, first_line
from deixis.runtime.media.clip import MAX_PIXELS, Frame, check_size
from deixis.runtime.media.hdr import HLG, PQ, tone_map
from deixis.runtime.system.hashing import stamps_of
from deixis.runtime.types import Picture

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
SUFFIXES |= {".heic", ".heif", ".hif"}
_UNREADABLE = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".exr", ".hdr", ".psd"}
_UNREADABLE |= {".jp2", ".j2k", ".tga", ".dpx", ".qoi", ".pcx", ".svg"}
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "GIF"]
_ONE_PICTURE = ("MPO", "TIFF", "HEIF")
"""Their further pictures are depth maps and thumbnails."""

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class Stills:
    """With no `fps`, the pictures are taken to be a second apart. A lone photo has no duration."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path = path
        self._files = list_frames(path) if path.is_dir() else [path]
        left_out = set(_shown(path)).difference(self._files) if path.is_dir() else ()
        self.others = sorted(each.name for each in left_out)
        self._fps = fps or 1.0
        self.expected_frames = len(self._files)
        self.timed = fps is not None or not path.is_dir()

    def frames(self) -> Iterator[Frame]:
        duration = 1 / self._fps if self.path.is_dir() else 0.0
        for index, file in enumerate(self._files):
            yield Frame(index, index / self._fps, duration, partial(read_photo, file))

    def fingerprint(self) -> object:
        stamps = stamps_of(self._files)
        return stamps and (stamps, self._fps, self.timed, self.path.is_dir())


class Animation:
    """An animated picture, which Pillow plays."""

    timed = True

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as image:
            self.expected_frames: int = getattr(image, "n_frames", 1)

    def frames(self) -> Iterator[Frame]:
        with _opened(self.path) as image:
            milliseconds = 0
            for index, frame in enumerate(ImageSequence.Iterator(image)):
                convert, shown = partial(_upright_rgb, frame.copy()), frame.info.get("duration") or 100
                yield Frame(index, milliseconds / 1000, shown / 1000, convert)
                milliseconds += shown


def picture_format(path: Path) -> tuple[str, bool] | None:
    """If the file's content is a picture: its format, and whether it is animated."""
    try:
        with _opened(path) as image:
            return str(image.format), image.format not in _ONE_PICTURE and getattr(
                image, "is_animated", False
            )
    except InputError as error:
        if isinstance(error.__cause__, UnidentifiedImageError):
            return None
        raise


def is_picture(path: Path) -> bool:
    """By its suffix, so that a damaged picture is refused and not skipped, or else by its content."""
    return path.suffix.lower() in SUFFIXES | _UNREADABLE or picture_format(path) is not None


def read_photo(path: Path | BinaryIO, max_pixels: int = MAX_PIXELS) -> Picture:
    with _opened(path, max_pixels) as stored:
        return _upright_rgb(stored)


def _upright_rgb(stored: Image.Image) -> Picture:
    """Turned by its EXIF tag, laid on white where it is transparent, and tone-mapped if it is HDR."""
    ImageOps.exif_transpose(image := stored, in_place=True)
    colour = stored.info.get("nclx_profile") or {}
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    picture = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if (transfer := colour.get("transfer_characteristics")) in (PQ, HLG):
        return tone_map(picture.astype(np.uint16) * np.uint16(257), transfer, colour["color_primaries"])
    return picture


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
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Can't read the picture {name}: {first_line(error)}. Copy it again, or save it as JPEG or PNG."
        ) from error


def list_frames(folder: Path) -> list[Path]:
    files = [file for file in _shown(folder) if file.is_file() and is_picture(file)]
    if unreadable := sorted(file.name for file in files if file.suffix.lower() in _UNREADABLE):
        raise InputError(f"deixis can't read {unreadable[0]} in {folder}. Save it as JPEG, or move it away.")
    if not files:
        raise InputError(f"{folder} holds no pictures. Name a video, a photo, or a folder of JPEGs or PNGs.")
    if all(re.fullmatch(r"\D*\d+\.\d+", file.stem) for file in files):  # Named by time: 0.25 before 0.5.
        return sorted(files, key=lambda file: _natural_key(file.stem, r"(\d+\.\d+)"))
    return sorted(files, key=lambda file: _natural_key(file.stem, r"(\d+)"))


def _shown(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if not each.name.startswith(".")]


def _natural_key(name: str, number: str) -> list[str | float]:
    parts = re.split(number, name.lower())
    return [*((float(p) if "." in p else int(p)) if at % 2 else p for at, p in enumerate(parts))]
