"""A video file, read to its real end whatever its header says."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from deixis.errors import InputError
from deixis.runtime.media.clip import MAX_PIXELS, Frame, check_size
from deixis.runtime.media.hdr import HLG, PQ, tone_map
from deixis.runtime.media.packets import Packets, Unpickable
from deixis.runtime.system.hashing import stamps_of
from deixis.runtime.types import Picture

# FFmpeg also "plays" text files, and playlists that name other files.
_NOT_VIDEO = {"tty", "bin", "xbin", "adf", "idf", "hls", "dash", "concat"}
_END_SLACK = 0.25
_TS_PACKETS = (188, 192, 204)


class Video:
    timed = True

    def __init__(self, path: Path, max_pixels: int = MAX_PIXELS, formats: str | None = None) -> None:
        """`formats` lists the only containers that FFmpeg may try, split by commas."""
        self.path, self._max_pixels = path, max_pixels
        self._options = {"protocol_whitelist": "file", "pattern_type": "none"}
        self._options |= {"format_whitelist": formats} if formats else {}
        self._packets = Packets()
        with self._opened() as (container, stream):
            self._tick = stream.time_base
            self.expected_frames = self._survey(container, stream)

    def frames(self) -> Iterator[Frame]:
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            gap = 1 / Fraction(stream.guessed_rate or 25)
            reformatter = VideoReformatter()
            origin: Fraction | None = None
            time = -gap
            index = -1
            for index, decoded in enumerate(container.decode(stream)):
                if decoded.is_corrupt:
                    raise self._damaged(f"frame {index} is broken")
                expected = time + gap
                if decoded.pts is None or not stream.time_base:
                    time = expected
                else:
                    stamp = decoded.pts * stream.time_base
                    if origin is None or stamp - origin <= time:  # The start, or a clock that jumped back.
                        origin = stamp - expected
                    time = stamp - origin
                    gap = decoded.duration * stream.time_base or gap
                yield Frame(index, float(time), float(gap), self._converter(decoded, stream, reformatter))
            if index < 0:
                raise self._damaged("no frame can be decoded")

    def fingerprint(self) -> object:
        return stamps_of([self.path])

    def times(self) -> list[float]:
        """Of every frame, from the packets alone. This and `pick` may raise `Unpickable`."""
        if not self._tick:
            raise Unpickable
        stamps, tick = self._packets.stamps(), self._tick
        return [(stamp - stamps[0]) * tick.numerator / tick.denominator for stamp in stamps]

    def pick(self, indices: Collection[int]) -> Iterator[Frame]:
        """Those frames, and the first and the last, as `frames` gives them."""
        times, reformatter = self.times(), VideoReformatter()
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            gap = 1 / Fraction(stream.guessed_rate or 25)
            for index, decoded in self._packets.decode(container, stream, {0, *indices, len(times) - 1}):
                gap = decoded.duration * Fraction(self._tick or 0) or gap
                yield Frame(index, times[index], float(gap), self._converter(decoded, stream, reformatter))

    def _converter(
        self, frame: av.VideoFrame, stream: av.VideoStream, reformatter: VideoReformatter
    ) -> Callable[[], Picture]:
        aspect = stream.sample_aspect_ratio or Fraction(1)
        check_size(self.path, round(frame.width * max(float(aspect), 1)), frame.height, self._max_pixels)
        return partial(_to_picture, frame, aspect, reformatter)

    @contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        try:
            with av.open(
                str(self.path.resolve()), options=self._options, metadata_errors="ignore"
            ) as container:
                if container.format.name in _NOT_VIDEO:
                    raise InputError(f"{self.path} is not a video. Name a video, a photo or a folder.")
                videos = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
                if not videos:
                    what = "only audio" if container.streams.audio else "no video"
                    raise InputError(f"{self.path} holds {what}. Name a file with a video track.")
                if videos[0].codec_context is None:
                    raise InputError(f"There is no decoder for {self.path}. Convert it to H.264.")
                check_size(self.path, videos[0].width, videos[0].height, self._max_pixels)
                yield container, videos[0]
        except av.FFmpegError as error:
            raise self._damaged(str(error.strerror).lower()) from error

    def _survey(self, container: InputContainer, stream: av.VideoStream) -> int:
        """Counts packets without decoding them, and refuses a file that ends before it says it does."""
        size = self.path.stat().st_size
        if any(entry.pos + entry.size > size for entry in stream.index_entries):
            raise self._damaged("its index points past the end of the file")
        if container.format.name == "mpegts" and all(size % packet for packet in _TS_PACKETS):
            raise self._damaged("it ends in the middle of a packet")
        count, end, longest = 0, 0.0, 0.0
        for packet in container.demux():
            if not packet.size:
                continue
            stamp = packet.pts if packet.pts is not None else packet.dts
            if stamp is not None and packet.time_base:
                stop = float((stamp + (packet.duration or 0)) * packet.time_base)
                longest, end = max(longest, stop - end if count else 0.0), max(end, stop)
            if packet.stream is stream:
                if packet.is_corrupt:
                    raise self._damaged(f"frame {count} is incomplete")
                count += not packet.is_discard
                self._packets.add(packet)
        promised = _promised_seconds(container, stream)
        if promised - end > max(_END_SLACK, longest):
            raise self._damaged(f"it ends at {end:.2f} s of {promised:.2f} s")
        if not count:
            raise self._damaged("it holds no frame")
        return count

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} is cut off, damaged or not a video: {cause}. Copy or record it again."
        )


def _promised_seconds(container: InputContainer, stream: av.VideoStream) -> float:
    """For the formats that state their length up front, but keep their index at the end."""
    if container.format.name.startswith(("matroska", "flv")):
        return (container.duration or 0) / av.time_base
    if container.format.name == "avi" and stream.time_base:
        return float(stream.frames * stream.time_base)
    return 0.0


def to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Picture:
    if frame.color_trc not in (PQ, HLG):
        return np.asarray(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray(), np.uint8)
    signal = np.asarray(reformatter.reformat(frame, format="rgb48le", threads=1).to_ndarray(), np.uint16)
    return tone_map(signal, frame.color_trc, frame.color_primaries)


def _to_picture(frame: av.VideoFrame, aspect: Fraction, reformatter: VideoReformatter) -> Picture:
    picture: NDArray[Any] = to_rgb(frame, reformatter)
    if aspect != 1:
        size = (max(1, round(frame.width * aspect)), frame.height)
        picture = cv2.resize(picture, size, interpolation=cv2.INTER_CUBIC)
    if (display := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # A stored point (x, y) is shown at (a·x + c·y, b·x + d·y). This covers mirrors as well as turns.
        (a, b, _), (c, d, _), _ = np.frombuffer(bytes(display), np.int32).reshape(3, 3).tolist()
        if abs(b) > abs(a):
            picture, a, d = picture.transpose(1, 0, 2), c, b
        picture = picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(picture, np.uint8)
