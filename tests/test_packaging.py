import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from setuptools.config.pyprojecttoml import load_file

ROOT = Path(__file__).resolve().parents[1]


def test_every_package_is_listed():
    listed = load_file(ROOT / "pyproject.toml")["tool"]["setuptools"]["packages"]
    tops = [file.parent for file in ROOT.glob("*/__init__.py")]
    folders = {file.parent.relative_to(ROOT) for top in tops for file in top.rglob("*.py")}
    assert set(listed) == {"deixis", *(".".join(["deixis", *folder.parts]) for folder in folders)}


def test_the_wheel_is_whole_and_answers_with_no_torch_and_no_network(hand_bundle, clip, copy, tmp_path):
    litter = shutil.ignore_patterns(".*", "build", "dist", "deixis-demo", "*.egg-info", "__pycache__")
    tops = [file.parent.name for file in ROOT.glob("*/__init__.py")]
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in (*tops, "tests", "docs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=litter)
    for file in (*ROOT.glob("*.py"), *(ROOT / name for name in ("py.typed", "pyproject.toml", "README.md"))):
        shutil.copy(file, source)
    wanted = {
        f"deixis/{f.relative_to(source)}" for top in tops for f in (source / top).rglob("*") if f.is_file()
    }
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {
            name for name in wheel.namelist() if name.count("/") > 1 and "dist-info" not in name
        } == wanted
    # A new environment gets the newest libraries that the base install allows, which no other test sees.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", site], check=True)
    python = next(site.glob("[bS]*/python*"))
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "-q", "--no-compile", wheel.filename], check=True)
    assert not list(site.rglob("site-packages/torch"))
    script = (
        "import sys; sys.addaudithook(lambda event, _: event.startswith('socket.') and sys.exit(event))\n"
        "from deixis.cli.main import main; main()"
    )
    command = [python, "-I", "-c", script, "ask", copy(hand_bundle), clip, "What?", "--json"]
    output = subprocess.check_output(command, cwd=tmp_path)
    assert json.loads(output)["answer"]


def test_help_loads_no_heavy_library():
    script = "import sys, deixis.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"numpy", "pydantic", "onnxruntime", "torch", "av", "cv2"}
