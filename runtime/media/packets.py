"""Decode only the stretches of a video that lead to the frames that are wanted."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from itertools import chain, pairwise
from typing import Any

import av
from av.container import InputContainer


class Unpickable(Exception):
    """The packets don't tell the frames. Only decoding them all does."""


class Packets:
    """A video stream's packets, as a pass without decoding finds them."""

    def __init__(self) -> None:
        self._shown = array("q")
        self._keys: list[tuple[int, int]] = []
        """Each keyframe's timestamp, and its place among the packets."""
        self._count, self._last, self._regular = 0, -(2**63), True

    def add(self, packet: "av.Packet[Any]") -> None:
        decoded_at = self._last if packet.dts is None else packet.dts
        if packet.pts is None or decoded_at < self._last or packet.has_sidedata("new_extradata"):
            self._regular = False
            return
        if packet.is_keyframe:
            self._keys.append((packet.pts, self._count))
        if not packet.is_discard:
            self._shown.append(packet.pts)
        self._count, self._last = self._count + 1, decoded_at

    def stamps(self) -> list[int]:
        """Each frame's, in the order of showing."""
        stamps = sorted(self._shown)
        if not self._regular or self._keys != sorted(self._keys) or any(a == b for a, b in pairwise(stamps)):
            raise Unpickable
        return stamps

    def decode(
        self, container: InputContainer, stream: av.VideoStream, wanted: Collection[int]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Every frame that comes out is checked against its packet's timestamp."""
        stamps, codec, left = self.stamps(), stream.codec_context, sorted(wanted, reverse=True)
        packets = chain((packet for packet in container.demux(stream) if packet.size), [None])
        index, floor, skipped = 0, -(2**63), False
        for place, packet in enumerate(packets):
            key = bisect_right(self._keys, (stamps[left[-1]], self._count)) - 1
            if left[-1] and key >= 0 and place < self._keys[key][1]:
                skipped = True
                continue
            if skipped:
                codec.flush_buffers()
                floor, skipped = self._keys[key][0], False
                index = bisect_left(stamps, floor)
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                raise Unpickable from error
            for frame in frames:
                if frame.pts is not None and frame.pts < floor:  # It leans on what was skipped.
                    continue
                if frame.pts != stamps[index] or frame.is_corrupt:
                    raise Unpickable
                if index == left[-1]:
                    yield left.pop(), frame
                if not left:
                    return
                index += 1
        raise Unpickable
