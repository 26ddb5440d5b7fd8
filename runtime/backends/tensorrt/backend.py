"""Open a TensorRT bundle."""

from deixis.devices.gpu import Driver, NoGpuError, find_gpu
from deixis.errors import InputError
from deixis.runtime.backends.backend import Provider
from deixis.runtime.backends.onnx.backend import OnnxBackend
from deixis.runtime.backends.runner import Runner
from deixis.runtime.backends.tensorrt.runner import TensorRtRunner
from deixis.runtime.bundle.files import Bundle
from deixis.runtime.bundle.manifest import Manifest
from deixis.runtime.types import Progress


class TensorRtBackend(OnnxBackend):
    """With the provider `cpu` or `cuda`, ONNX Runtime runs the graphs that the engines are built from."""

    title = "TensorRT"
    providers = (*OnnxBackend.providers, "tensorrt")

    def open(self, bundle: Bundle, provider: Provider, threads: int | None, progress: Progress) -> Runner:
        if provider in ("auto", "tensorrt"):
            return TensorRtRunner(bundle, progress)
        if provider == "cuda" and bundle.manifest.has_nvfp4:
            raise InputError("ONNX Runtime has no NVFP4. Leave out --provider, or pass cpu to simulate it.")
        return super().open(bundle, provider, threads, progress)

    def nearest_provider(self, sm: int | None) -> Provider:
        try:
            return "auto" if find_gpu(Driver()).sm == sm else "cpu"
        except NoGpuError:
            return "cpu"

    def compiled(self, manifest: Manifest, runner: Runner) -> str:
        if isinstance(runner, TensorRtRunner):
            return f"The engines that ran, for {runner.provider}."
        if origin := next(iter(manifest.engines.values()), None):
            return f"{', '.join(manifest.engines)}, for {origin.gpu} with {origin.library} {origin.version}."
        return "Nothing yet. The device builds its own engines."

    def caveats(self, runner: Runner) -> list[str]:
        if isinstance(runner, TensorRtRunner):
            return []
        return ["This verdict is for the graphs in ONNX Runtime. The TensorRT engines were not run."]
