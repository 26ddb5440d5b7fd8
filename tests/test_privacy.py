"""ONNX Runtime reports from native code, which Python cannot watch, and queues each in the home folder."""

import json
import subprocess
import sys

import pytest

from deixis.runtime.bundle.manifest import read_manifest
from deixis.runtime.system.hashing import stamp_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Python needs more of its environment there")


def stored(home, *words):
    """The environment is bare, because ONNX Runtime keeps quiet where it finds a CI's variables."""
    subprocess.run([sys.executable, *words], env={"HOME": str(home)}, check=True, capture_output=True)
    return [file for file in home.rglob("*") if file.is_file() and file.stat().st_size]


def test_asking_makes_no_device_id_and_queues_no_report(bundle, clip, tmp_path):
    """All that it stores is which of the bundle's files it has checked."""
    (record,) = stored(tmp_path, "-m", "deixis", "ask", bundle, clip, "What?")
    assert record.parent == tmp_path / ".cache" / "deixis" / "checked"
    names = read_manifest(bundle).files
    assert json.loads(record.read_bytes()) == {name: list(stamp_of(bundle / name)) for name in names}


def test_the_hub_gets_no_usage_data(tmp_path):
    script = (
        "import deixis; from huggingface_hub.utils import build_hf_headers\n"
        "assert 'torch' not in build_hf_headers()['user-agent']"
    )
    assert not stored(tmp_path, "-c", script)
