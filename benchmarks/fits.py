"""The planner's table of which of the papers' models fits which device, as in docs/devices.md."""

from pathlib import Path
from tempfile import TemporaryDirectory

from shapes import MODELS, write_config

from deixis.devices.profile import device_names
from deixis.export.backends.registry import find_backend
from deixis.export.planning import Needs, plan_for, read_network
from deixis.models.families.architecture import Network


def cell(network: Network, device: str) -> str:
    """The most frames up to the model's own, and then the best precision. TensorRT goes before GGUF."""
    for frames in (each for each in (32, 16, 8, 4, 1) if each <= network.sampling.frames):
        for backend in ("trt", "gguf"):
            if (
                found := plan_for(
                    network,
                    find_backend(backend, device),
                    None,
                    Needs(frames, calibration="where recommended"),
                )
            ).fits:
                return f"{'gguf ' * (backend == 'gguf')}{found.precision}, {frames}"
    return "no"


def table(folder: Path) -> str:
    for name in MODELS:
        write_config(name, folder / name)
    networks = [read_network(folder / name, None) for name in MODELS]
    rows = [["", *MODELS], ["---"] * (len(MODELS) + 1)]
    for device in device_names():
        if device != "cpu":
            rows.append([f"`{device}`", *(cell(network, device) for network in networks)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print(table(Path(scratch)))
