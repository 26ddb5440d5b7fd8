import gc
import os
import shutil
import sys
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub.constants
import pytest
from hypothesis import settings

from deixis.cli.main import main
from deixis.export.pipeline import export
from deixis.models.source import Source
from deixis.runtime.backends.onnx import sessions
from deixis.runtime.model import load
from deixis.runtime.system.cache import remember_sources
from support import clips, families, qwen3_vl, tiny
from support.oracle import Oracle

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

collect_ignore_glob = [] if find_spec("tensorrt_rtx") else ["*/tensorrt/*", "*/gpu/*", "*/benchmarks/*"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share costly fixtures go to one process, and the longest groups start first."""
    for item in items:
        shared = "real" if item.get_closest_marker("real") else "parity" * ("trained" in item.fixturenames)
        item.add_marker(pytest.mark.xdist_group(shared or str(item.path.relative_to(Path(__file__).parent))))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group").args[0] not in ("real", "parity"))
    gc.freeze()  # Every export collects garbage, and need not walk through torch and transformers again.


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The hub's cache has been found by now, and stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_each_worker():
    """Each core has a worker, so ONNX Runtime's further threads would only spin."""
    options = sessions.session_options
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(sessions, "session_options", lambda threads: options(threads or 1))
        yield


@pytest.fixture(scope="session")
def origins(checkpoint, adapter):
    return Source(checkpoint, adapter).origins()


@pytest.fixture(autouse=True)
def known_sources(request):
    """Parity finds the shared bundles' checkpoint, whichever test exported it, or a copy of it, before."""
    if "adapter" in request.fixturenames:
        remember_sources(*map(request.getfixturevalue, ("origins", "checkpoint", "adapter")))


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
def exported(tmp_path_factory):
    """Exports a model once for each set of options. A test that changes the bundle takes a `copy`."""

    @cache
    def once(model, options):
        with pytest.MonkeyPatch.context() as patch:
            if find_spec("tensorrt_rtx"):
                from support.stand_in_tensorrt import recording_build

                patch.setattr("deixis.export.backends.tensorrt.writer.build_engine", recording_build)
            return export(model, tmp_path_factory.mktemp("export") / "bundle", hands="none", **dict(options))

    return lambda model, **options: once(model, frozenset(each for each in options.items() if each[1]))


@pytest.fixture(scope="session")
def bundles(exported, checkpoint, adapter):
    """The tiny model's bundle at a precision."""
    return lambda precision: exported(checkpoint, adapter=adapter, precision=precision).bundle.folder


@pytest.fixture(scope="session")
def trt_bundles(exported, checkpoint, adapter):
    """The tiny model's bundle for a device, with real engines if the device is a laptop."""

    def at(device, precision):
        return exported(checkpoint, adapter=adapter, device=device, precision=precision).bundle.folder

    return at


@pytest.fixture(scope="session")
def laptop(trt_bundles):
    return trt_bundles("rtx-4060-laptop", "int8")


@pytest.fixture(scope="session")
def jetson(trt_bundles):
    return trt_bundles("jetson-orin-nano", "int4")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Puts a stand-in for a GPU with TensorRT in place."""
    from support.stand_in_tensorrt import StandIn

    return partial(StandIn, monkeypatch, tmp_path / "cache")


@pytest.fixture(scope="session")
def bundle(bundles):
    return bundles("fp32")


@pytest.fixture(scope="session")
def model(bundle):
    return load(bundle, provider="cpu")


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """A tiny model of one of the papers' families, by its name in `families.MAKERS`; or "qwen3-vl"."""

    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return qwen3_vl.make(folder) if name == "qwen3-vl" else families.make(name, folder)

    return cache(make)


@pytest.fixture(scope="session")
def exported_case(exported, cases):
    """The export of one of those. These need no download."""

    def at(name, precision, **options):
        return exported(cases(name).model, adapter=cases(name).adapter, precision=precision, **options)

    return at


@pytest.fixture(scope="session")
def ggufs(exported_case):
    return partial(exported_case, backend="gguf")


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


@pytest.fixture(scope="module")
def browser():
    """Chromium, with a fake camera."""
    from playwright.sync_api import expect, sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-gpu"]
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
