"""Each feature through each interface, on a small input and on one ten times as large, beside its floor.

A floor is the part that deixis can't do without, timed alone: the runner's work on as many frames and
tokens, FFmpeg's or Pillow's decoding, or SHA-256. Times are kept in the folder, so a run can be resumed.
"""

import argparse
import base64
import hashlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import time
import timeit
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from feature_inputs import FPS, Inputs
from huggingface_hub.constants import HF_HOME
from PIL import Image
from processes import DEIXIS, measured
from websockets.sync.client import connect

from deixis.runtime.bundle.files import open_bundle
from deixis.runtime.hands.tracking import track_hands
from deixis.runtime.inputs.prompt import VISUAL, Question, Slot
from deixis.runtime.live.session import Session
from deixis.runtime.model import load
from deixis.runtime.system.cache import cache_folder

QUESTION, OPTIONS = "What is this?", ("a mug", "a pen")
ASKED = (QUESTION, *(word for each in OPTIONS for word in ("--option", each)))
Times = Iterator[tuple[str, float]]
"""Each interface with its seconds, and the floor."""


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def command(*words: object) -> float:
    return measured([*DEIXIS, *words, "--json"])["process"]


def decoding(video: Path) -> float:
    with av.open(str(video)) as file:
        file.streams.video[0].thread_type = "AUTO"
        return seconds(lambda: sum(1 for _ in file.decode(video=0)))


class Features:
    """Each public method times one feature at a size."""

    def __init__(self, bundle: Path, inputs: Inputs, scratch: Path, owner: ExitStack) -> None:
        self._bundle, self._inputs, self._scratch, self._owner = bundle, inputs, scratch, owner
        self._model = load(bundle)
        self._floor = cache(self._runner_alone)
        self._model.ask(inputs.photo(0.3), QUESTION, OPTIONS)

    def video(self, frames: int) -> Times:
        yield from self._ask(self._inputs.video(frames), "video", 4)

    def photo(self, megapixels: float) -> Times:
        yield from self._ask(self._inputs.photo(megapixels), "image", 1)

    def folder(self, files: int) -> Times:
        folder = self._inputs.folder(files)
        found = measured(
            [*DEIXIS, "ask", self._bundle, folder, *ASKED, "--frames", 32, "--fps", FPS, "--json"]
        )
        yield "command", found["process"]
        yield "floor", self._floor(32, round(found["prompt_tokens"], -2))

    def keypoints(self, lines: int) -> Times:
        video, file = self._inputs.video(lines), self._inputs.keypoints(lines)
        answer = self._model.ask(video, QUESTION, OPTIONS, frames=4, keypoints=file)
        yield "Python", answer.seconds
        yield "command", command("ask", self._bundle, video, *ASKED, "--frames", 4, "--keypoints", file)
        yield "floor", self._floor(4, answer.prompt_tokens)

    def follow_up(self, turns: int) -> Times:
        video, history = self._inputs.video(150), [(f"What is thing {n}?", "A mug.") for n in range(turns)]
        ask = partial(self._model.ask, video, QUESTION, OPTIONS, frames=4)
        ask(history=history[:-1])
        yield "Python", (answer := ask(history=history)).seconds
        self._chat(video, "video", 4, history[:-1])
        yield "HTTP", seconds(lambda: self._chat(video, "video", 4, history))
        yield "floor", self._floor(0, 40, answer.prompt_tokens - 40)

    def live_frame(self, megapixels: float) -> Times:
        photo = self._inputs.photo(megapixels)
        picture, stored = np.asarray(Image.open(photo)), photo.read_bytes()
        with Session(self._model, rate=0.001) as session:
            session.push(picture)
            session.wait()
            yield "Python", seconds(lambda: (session.push(picture, hands=[]), session.wait()), 30)
        with connect(f"ws://{self._server}/v1/live") as live:
            live.recv()

            def push() -> None:
                live.send(json.dumps({"type": "frame", "time": 0, "hands": []}))
                live.send(stored)
                live.recv()

            push()
            self._live_answer(live)
            yield "WebSocket", seconds(push, 30)
        yield "floor", seconds(lambda: Image.open(photo).load(), 30)

    def live_question(self, frames: int) -> Times:
        photo = self._inputs.photo(0.3)  # The same each time, so that it is encoded once.
        with Session(self._model, frames=32, stale_after=600) as session:
            for number in range(frames):
                session.push(np.asarray(Image.open(photo)), number, [])
                session.wait()
            ask = partial(session.ask, QUESTION, OPTIONS)
            yield "Python", seconds(lambda: (ask().result(), session.forget()), 9)
            tokens = ask().result().prompt_tokens
            ids = self._model.prompter.live().build(Question(QUESTION, OPTIONS), [Slot(0, False)], 0)
            own = len(ids) - 1 - int(np.flatnonzero(ids == VISUAL)[-1])
        with connect(f"ws://{self._server}/v1/live") as live:
            live.recv()
            for number in range(frames):
                live.send(json.dumps({"type": "frame", "time": number, "hands": []}))
                live.send(photo.read_bytes())
                while len(json.loads(live.recv())["frames"]) <= number:
                    time.sleep(0.05)
                    live.send(json.dumps({"type": "status"}))
            time.sleep(1)
            yield "WebSocket", seconds(lambda: self._live_answer(live), 9)
        yield "floor", self._floor(0, own, tokens - own)

    def hands(self, frames: int) -> Times:
        video, output = self._inputs.video(frames), self._new("hands.jsonl")
        yield "Python", seconds(lambda: track_hands(self._bundle, video, output))
        yield "command", command("hands", self._bundle, video, "-o", output)
        yield "floor", decoding(video)

    def convert(self, frames: int) -> Times:
        video, address = self._inputs.video(frames), self._server
        yield "HTTP", seconds(lambda: _post(f"http://{address}/v1/convert", video.read_bytes(), "video/mp4"))
        yield "floor", decoding(video)

    def checking_files(self, _: int) -> Times:
        shutil.rmtree(cache_folder() / "checked")
        yield "Python, first load", seconds(lambda: open_bundle(self._bundle))
        yield "Python, second load", seconds(lambda: open_bundle(self._bundle))
        files = list(self._bundle.iterdir())
        yield "floor", seconds(lambda: [hashlib.file_digest(path.open("rb"), "sha256") for path in files])

    def verify(self, _: int) -> Times:
        yield "command", command("verify", self._bundle)

    def plan(self, frames: int) -> Times:
        yield "command", command("plan", self._origin, "--device", "jetson-orin-nano", "--frames", frames)

    def export(self, _: int) -> Times:
        yield "command", command("export", self._origin, "--adapter", "demo", "-o", self._new("bundle"))

    def synth(self, questions: int) -> Times:
        yield "command", command("synth", "--questions", questions, "-o", self._new("scenes"))

    def eval(self, questions: int) -> Times:
        yield "command", command("eval", self._bundle, self._inputs.questions(questions))
        yield "floor", self._inputs.videos_in(questions) * self._floor(1, 3 * 130)

    def parity(self, questions: int) -> Times:
        file, reference = self._inputs.questions(questions), self._new("reference.npz")
        given = "parity", self._bundle, file, "--tolerance", 100, "--reference", reference
        yield "command", command(*given)
        yield "command, with its reference", command(*given)

    def train(self, questions: int) -> Times:
        file = self._inputs.questions(questions)
        yield "command", command("train", self._origin, file, "--batch", 3, "-o", self._new("adapter"))

    def _ask(self, media: Path, kind: str, frames: int) -> Times:
        answer = self._model.ask(media, QUESTION, OPTIONS, frames=frames)
        yield "Python", answer.seconds
        yield "command", command("ask", self._bundle, media, *ASKED, "--frames", frames)
        assert self._server
        yield "HTTP", seconds(lambda: self._chat(media, kind, frames, []))
        yield "floor", self._floor(frames, answer.prompt_tokens)

    def _chat(self, media: Path, kind: str, frames: int, history: list[tuple[str, str]]) -> None:
        url = f"data:{kind}/{'mp4' if kind == 'video' else 'jpeg'};base64,"
        shown = {
            "type": f"{kind}_url",
            f"{kind}_url": {"url": url + base64.b64encode(media.read_bytes()).decode()},
        }
        texts = [*(text for turn in history for text in turn), QUESTION]
        messages: list[Any] = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)
        ]
        messages[0]["content"] = [shown, {"type": "text", "text": texts[0]}]
        body = {"model": "", "messages": messages, "options": OPTIONS, "frames": frames}
        _post(f"http://{self._server}/v1/chat/completions", json.dumps(body).encode(), "application/json")

    def _live_answer(self, live: Any) -> None:
        live.send(json.dumps({"type": "ask", "question": QUESTION, "options": OPTIONS}))
        while (kind := json.loads(live.recv())["type"]) != "answer":
            assert kind == "text"
        live.send(json.dumps({"type": "forget"}))
        live.recv()

    def _runner_alone(self, frames: int, tokens: int, past: int = 0) -> float:
        runner, picture = self._model.runner, np.zeros(self._model.pixels.shape, np.uint8)
        for each in self._model.caches:
            each.forget()
        runner.truncate(0)
        if past:
            runner.append([100] * past)

        def work() -> None:
            runner.truncate(past)
            runner.encode_frames([picture] * frames)
            runner.append([100] * tokens)

        return seconds(work, 1 if frames > 1 else 5)

    def _new(self, name: str) -> Path:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        return self._scratch / name

    @property
    def _origin(self) -> str:
        return self._model.manifest.origins["model"].name

    @cached_property
    def _server(self) -> str:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        words = [*DEIXIS, "serve", self._bundle, "--port", str(port), "--frames", "32"]
        self._owner.callback(self._owner.enter_context(subprocess.Popen(words, stdout=2)).terminate)
        for _ in range(600):
            time.sleep(0.1)
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return f"127.0.0.1:{port}"
        raise SystemExit("The server didn't start.")


def _post(url: str, body: bytes, kind: str) -> None:
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": kind})) as response:
        response.read()


SIZES: dict[str, tuple[float, ...]] = {
    "video": (150, 1500),
    "photo": (1.2, 12),
    "folder": (200, 2000),
    "keypoints": (150, 1500),
    "follow_up": (2, 20),
    "live_frame": (0.3, 3),
    "live_question": (3, 30),
    "hands": (15, 150),
    "convert": (15, 150),
    "checking_files": (1,),
    "verify": (1,),
    "plan": (6, 60),
    "export": (1,),
    "synth": (30, 300),
    "eval": (3, 30),
    "parity": (3, 30),
    "train": (3, 30),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="of SmolVLM2 with the demo adapter")
    parser.add_argument("video", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("build/features"))
    parser.add_argument("--rows", nargs="+", choices=SIZES, default=list(SIZES))
    args = parser.parse_args()
    os.environ |= {"XDG_CACHE_HOME": str((args.folder / "cache").resolve()), "HF_HOME": HF_HOME}
    with ExitStack() as owner:
        features = Features(
            args.bundle, Inputs(args.video, args.folder / "inputs"), args.folder / "out", owner
        )
        for name in args.rows:
            if not (path := args.folder / f"{name}.json").exists():
                path.write_text(json.dumps([dict(getattr(features, name)(size)) for size in SIZES[name]]))
            columns = json.loads(path.read_text())
            for interface in columns[0]:
                cells = " | ".join(f"{column[interface]:.3g}" for column in columns)
                print(
                    f"| {name}, {' and '.join(map(str, SIZES[name]))} | {interface} | {cells} |", flush=True
                )


if __name__ == "__main__":
    main()
