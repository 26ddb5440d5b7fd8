"""The README's commands, as they are written, but for a tiny model and a file in place of the camera."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from support.tiny import REAL, make_adapter

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def serve(words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", *words, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with (
                    suppress(OSError),
                    urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=30) as page,
                ):
                    return page.status == 200
                time.sleep(0.2)
        finally:
            server.terminate()


def test_its_commands_run_in_order(deixis, checkpoint, clip, hand_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEIXIS_HAND_MODELS", str(hand_models))
    shutil.copy(clip, "clip.mp4")
    adapter = make_adapter(tmp_path / "adapter", checkpoint, hint={"joints": "wrist"})
    swaps = {REAL: str(checkpoint), "demo": str(adapter), "0": "clip.mp4"}
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^deixis .*", README, re.MULTILINE)]
    assert {"export", "ask", "stream", "serve", "parity"} <= {words[1] for words in commands}
    for words in ([swaps.get(word, word) for word in each] for each in commands):
        if words[1] == "serve":
            assert serve(words)
        elif words[1] == "stream":
            ran = subprocess.run(
                [sys.executable, "-m", *words], input=b"What is this?\n", capture_output=True
            )
            assert ran.returncode == 0 and ran.stdout.strip(), ran.stderr
        else:
            status, _, err = deixis(*words[1:], *["--questions", 6] * (words[1] == "synth"))
            assert status == (3 if words[1] == "parity" else 0), err  # Six questions decide nothing.


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        heads = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", head.lower()).replace(" ", "-") for head in heads}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, name, anchor)
