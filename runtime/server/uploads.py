"""A chat request's question and media. Media come as `data:` URLs, and nothing else is ever opened."""

import base64
import binascii
import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from deixis.errors import InputError
from deixis.runtime.inputs.gesture import Cue
from deixis.runtime.media.clip import Clip, Frame
from deixis.runtime.media.stills import read_photo
from deixis.runtime.media.video import Video
from deixis.runtime.server import limits
from deixis.runtime.system.hashing import read_sha256

_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,gif"
"""None of these can name another file."""


class _Lenient(BaseModel):
    """Clients send null for what they don't set."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class _Url(BaseModel):
    url: str


class _File(BaseModel):
    file_data: str


class _Part(_Lenient):
    type: Literal["text", "image_url", "video_url", "file"]
    text: str = ""
    image_url: _Url | None = None
    video_url: _Url | None = None
    file: _File | None = None

    @property
    def url(self) -> str:
        given = self.image_url or self.video_url
        return given.url if given else self.file.file_data if self.file else ""

    @property
    def is_video(self) -> bool:
        return self.type == "video_url" or (self.type == "file" and not self.url.startswith("data:image/"))


class _Message(BaseModel):
    role: str
    content: list[_Part] | str | None = None

    @property
    def parts(self) -> list[_Part]:
        return (
            [_Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []
        )

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.type == "text")


class ChatRequest(_Lenient):
    """`options`, `keypoints`, `frames` and `pointing` are deixis's own. Sampling settings are ignored."""

    messages: list[_Message] = Field(min_length=1)
    stream: bool = False
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: Literal[1] = 1
    tools: Any = None
    functions: Any = None
    stop: Any = None
    options: list[str] = []
    keypoints: list[dict[str, Any]] | None = None
    frames: int | None = None
    pointing: Cue | None = None

    @field_validator("tools", "functions", "stop")
    @classmethod
    def _is_empty(cls, value: Any) -> None:
        if value:
            raise ValueError("this server doesn't support that, so leave it out or empty")

    @property
    def question(self) -> str:
        if self.messages[-1].role != "user":
            raise InputError("The last message must be the user's.")
        return self._turns()[-1][0]

    @property
    def history(self) -> list[tuple[str, str]]:
        return [(question, answer) for question, answer in self._turns()[:-1] if question]

    @property
    def notes(self) -> list[str]:
        """What of the messages the model doesn't get."""
        roles = sorted({message.role for message in self.messages} - {"user", "assistant"})
        notes = [
            f"The model has a fixed system prompt, so it didn't get the messages of: {', '.join(roles)}."
        ] * bool(roles)
        if sum(any(part.type != "text" for part in message.parts) for message in self.messages) > 1:
            notes.append("The model sees one clip, so it got only the latest message's media.")
        if any(not question for question, _ in self._turns()[:-1]):
            notes.append("An assistant's message that answers no question in words was left out.")
        return notes

    def _turns(self) -> list[tuple[str, str]]:
        """Each question with its answer. Messages in a row from one side count as one."""
        spoken = (message for message in self.messages if message.role in ("user", "assistant"))
        turns = list[tuple[str, str]]()
        for role, run in groupby(spoken, lambda message: message.role):
            text = "\n".join(filter(None, (message.text for message in run)))
            if role == "user":
                turns.append((text if text.strip() else "", ""))
            else:
                turns[-1:] = [(turns[-1][0] if turns else "", text.strip())]
        return turns

    def media(self) -> list[_Part]:
        """Of the latest message that has any."""
        every = ([part for part in message.parts if part.type != "text"] for message in self.messages[::-1])
        parts = next(filter(None, every), [])
        if not parts or len(parts) > (1 if any(part.is_video for part in parts) else limits.IMAGES):
            raise InputError(f"Send one video, or 1 to {limits.IMAGES} images.")
        if not all(part.url.startswith("data:") for part in parts):
            raise InputError("This server fetches no URL and opens no path. Send the media as a data: URL.")
        return parts

    def clip(self, folder: Path) -> Clip:
        parts = self.media()
        if not parts[0].is_video:
            return _Pictures(folder, [_decoded(part.url) for part in parts], len(parts), len(parts) == 1)
        (path := folder / "video").write_bytes(_decoded(parts[0].url))
        return read_video(path)

    def keypoint_file(self, folder: Path) -> Path | None:
        if self.keypoints is None:
            return None
        (path := folder / "keypoints").write_text(
            "\n".join(map(json.dumps, self.keypoints)), encoding="utf-8"
        )
        return path


@dataclass
class _Pictures:
    """A second apart, as a folder of frames is."""

    path: Path
    files: list[bytes]
    expected_frames: int
    timed: bool

    def frames(self) -> Iterator[Frame]:
        for index, data in enumerate(self.files):
            yield Frame(index, index, len(self.files) > 1, partial(read_picture, data))

    def fingerprint(self) -> object:
        return [hashlib.sha256(data).digest() for data in self.files]


class _UploadedVideo(Video):
    def fingerprint(self) -> object:
        """Each request has a file of its own, so only the contents can tell."""
        return read_sha256(self.path)


def read_video(path: Path) -> Video:
    video = _UploadedVideo(path, limits.PIXELS, _CONTAINERS)
    if video.expected_frames > limits.VIDEO_FRAMES:
        raise InputError(f"The video has over {limits.VIDEO_FRAMES:,} frames. Cut it.")
    return video


@contextmanager
def without_folder(scratch: str) -> Iterator[None]:
    """An error names an upload, and not the place where the server kept it."""
    try:
        yield
    except InputError as error:
        raise type(error)(str(error).replace(scratch + os.sep, "The ")) from error


def read_picture(data: bytes) -> Any:
    return read_photo(io.BytesIO(data), limits.PIXELS)


def _decoded(url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode(data)
    except (binascii.Error, ValueError):
        pass
    raise InputError("A data: URL must be data:TYPE;base64, and then valid base64.")
