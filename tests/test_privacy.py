"""ONNX Runtime reports from native code, which Python cannot watch, and queues each in the home folder."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Python needs more of its environment there")


def stored(home, *words):
    """The environment is bare, because ONNX Runtime keeps quiet where it finds a CI's variables."""
    subprocess.run([sys.executable, *words], env={"HOME": str(home)}, check=True, capture_output=True)
    return b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_asking_makes_no_device_id_and_queues_no_report(bundle, clip, tmp_path):
    assert not stored(tmp_path, "-m", "deixis", "ask", bundle, clip, "What?")


def test_the_hub_gets_no_usage_data(tmp_path):
    script = (
        "import deixis; from huggingface_hub.utils import build_hf_headers\n"
        "assert 'torch' not in build_hf_headers()['user-agent']"
    )
    assert not stored(tmp_path, "-c", script)
