"""The planner's table of which of the papers' models fits which device, as in docs/devices.md."""

from pathlib import Path
from tempfile import TemporaryDirectory

from shapes import MODELS, write_config

from deixis.devices.profile import device_names
from deixis.export.planning import plan


def cell(model: Path, device: str) -> str:
    """The most frames up to the model's own, and then the best precision. TensorRT goes before GGUF."""
    own = plan(model, device).frames
    for frames in (each for each in (32, 16, 8, 4, 1) if each <= own):
        for backend in ("trt", "gguf"):
            if (found := plan(model, device, backend=backend, frames=frames)).fits:
                return f"{'gguf ' * (backend == 'gguf')}{found.precision}, {frames}"
    return "no"


def table(folder: Path) -> str:
    for name in MODELS:
        write_config(name, folder / name)
    rows = [["", *MODELS], ["---"] * (len(MODELS) + 1)]
    for device in device_names():
        if device != "cpu":
            rows.append([f"`{device}`", *(cell(folder / name, device) for name in MODELS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print(table(Path(scratch)))
