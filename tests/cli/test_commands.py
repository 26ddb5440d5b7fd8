import json
import shlex
import subprocess
import sys

import pytest
from PIL import Image

from support.clips import line, marker, write_audio, write_lines
from support.command import WITHOUT_TORCH
from support.tiny import make_adapter


def test_export_ends_with_a_command_that_runs(deixis, checkpoint, adapter, clip, tmp_path):
    folder = tmp_path / "my [b]bundle's $HOME"
    status, out, _ = deixis("export", checkpoint, "--adapter", adapter, "--hands", "none", "-o", folder)
    assert status == 0 and f"Wrote {folder}: onnx, int8" in out
    _, *words = shlex.split(out.splitlines()[-1].removeprefix("Next: "))
    assert deixis(*[clip if word == "VIDEO" else word for word in words], "--max-tokens", 2)[0] == 0


def test_ask_prints_one_object(deixis, bundle, clip, tmp_path):
    keypoints = write_lines(tmp_path / "hands.jsonl", line(1.9, 0.75))
    words = ["--option", "a mug", "--option", "a pen", "--frames", 2, "--keypoints", keypoints, "--json"]
    status, out, _ = deixis("ask", bundle, clip, "What is this?", *words, "--provider", "cpu")
    result = json.loads(out)
    assert status == 0 and result["provider"] == "CPUExecutionProvider" and result["seconds"] > 0
    best = result["option_probs"].index(max(result["option_probs"]))
    assert (result["letter"], result["answer"]) == [("A", "a mug"), ("B", "a pen")][best]
    assert sum(result["option_probs"]) == pytest.approx(1)
    assert result["frames"] == [
        {"index": 0, "time": 0, "hand_confidence": None, "hand_token": False, "picture": True},
        {"index": 19, "time": 1.9, "hand_confidence": 0.75, "hand_token": True, "picture": True},
    ]


def test_a_photo_and_a_folder_of_frames(deixis, bundle, tmp_path):
    for number in range(3):
        Image.fromarray(marker(number)).save(tmp_path / f"{number}.png")
    for video, extra, times in [(tmp_path / "0.png", [], [0]), (tmp_path, ["--fps", 2], [0, 0.5, 1])]:
        _, out, _ = deixis("ask", bundle, video, "What?", "--max-tokens", 1, "--json", *extra)
        assert [frame["time"] for frame in json.loads(out)["frames"]] == times


def test_hands(deixis, hand_bundle, clip, tmp_path):
    status, out, _ = deixis(
        "hands", hand_bundle, clip, "-o", tmp_path / "k.jsonl", "--draw", tmp_path / "d.mp4"
    )
    assert status == 0 and "0 of 20 frames" in out
    assert {file.name for file in tmp_path.iterdir()} == {"k.jsonl", "d.mp4"}


def test_text_cannot_drive_the_terminal(deixis, bundle, clip):
    _, out, _ = deixis("ask", bundle, clip, "Which?", "--option", "\x1b[2J[red]", "--option", "b")
    assert "\x1b" not in out and r"\x1b[2J[red]" in out


def test_bad_input_gets_one_message_and_status_2(deixis, checkpoint, bundle, clip, tmp_path):
    ask, export = ["ask", bundle, clip, "What?"], ["export", checkpoint, "--hands", "none", "-o"]
    narrow = make_adapter(tmp_path / "narrow", width=8)
    cases = {
        "There is no file": ["ask", bundle, tmp_path / "absent.mp4", "What?"],
        "only audio": ["ask", bundle, write_audio(tmp_path / "sound.mp4"), "What?"],
        "There is no bundle": ["verify", tmp_path / "absent"],
        "is not a bundle": ["ask", clip, bundle, "What?"],
        "context is 2,048": ["ask", bundle, clip, "word " * 3000],
        "line 1": [*ask, "--keypoints", write_lines(tmp_path / "k.jsonl", line(60))],
        "--tau must": [*ask, "--tau", "nan"],
        "--frames must": [*ask, "--frames", 0],
        "--threads must": [*ask, "--threads", 0],
        "no hand estimator": ["hands", bundle, clip, "-o", tmp_path / "out.jsonl"],
        "width 8": [*export, tmp_path / "out", "--adapter", narrow],
        "backend has no precision 'fp8'": [*export, tmp_path / "out", "--precision", "fp8"],
        "no export wrote": [*export, narrow],
        "Can't write": [*export, clip / "out"],
        "no demo wrote": ["demo", "-o", narrow],
    }
    for message, words in cases.items():
        status, out, err = deixis(*words)
        (error,) = (each for each in err.splitlines() if not each.endswith("..."))
        assert (status, out) == (2, "") and error.startswith("Error: ") and message in error
    assert {file.name for file in tmp_path.iterdir()} == {"narrow", "sound.mp4", "k.jsonl"}


def test_an_export_without_its_extra_says_what_to_install(checkpoint, tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, "export", checkpoint, "-o", "bundle"]
    refused = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert refused.returncode == 2 and 'pip install ".[export]"' in refused.stderr
