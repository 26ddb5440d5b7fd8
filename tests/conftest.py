import os
import shutil
import sys
from functools import cache
from pathlib import Path

import huggingface_hub.constants
import pytest
from hypothesis import settings

from deixis.cli.main import main
from deixis.export.pipeline import export
from deixis.runtime.model import load
from support import clips, families, tiny
from support.oracle import Oracle

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The hub's cache has been found by now, and stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, checkpoint):
    return tiny.make_adapter(tmp_path_factory.mktemp("adapter"), checkpoint)


@pytest.fixture(scope="session")
def oracle(checkpoint, adapter):
    return Oracle(checkpoint, adapter)


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, checkpoint, adapter):
    """The tiny model's bundle at a precision, exported once."""

    @cache
    def at(precision):
        folder = tmp_path_factory.mktemp(precision) / "bundle"
        export(checkpoint, folder, adapter=adapter, precision=precision, hands="none")
        return folder

    return at


@pytest.fixture(scope="session")
def bundle(bundles):
    return bundles("fp32")


@pytest.fixture(scope="session")
def model(bundle):
    return load(bundle, provider="cpu")


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """A tiny model of one of the papers' families, by its name in `families.MAKERS`."""
    return cache(lambda name: families.make(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def hand_models():
    folder = Path(os.environ.get("DEIXIS_HAND_MODELS") or Path(sys.prefix) / "hand-models")
    if not folder.is_dir():
        pytest.skip("the hand models are absent; run `make hand-models`")
    return folder


@pytest.fixture(scope="session")
def hand_bundle(tmp_path_factory, checkpoint, adapter, hand_models):
    folder = tmp_path_factory.mktemp("hands") / "bundle"
    export(checkpoint, folder, adapter=adapter, hand_models=hand_models)
    return folder


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """Twenty numbered frames, ten a second."""
    return clips.numbered(tmp_path_factory.mktemp("clip") / "clip.mp4")


@pytest.fixture
def copy(tmp_path):
    return lambda folder: Path(shutil.copytree(folder, tmp_path / f"{folder.parent.name}-{folder.name}"))


@pytest.fixture
def deixis(monkeypatch, capsys):
    """Runs the command in this process, and returns its status, stdout and stderr."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["deixis", *map(str, words)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
