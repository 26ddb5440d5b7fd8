"""The planner's table of which of the papers' models fits which device, as in docs/devices.md."""

from pathlib import Path
from tempfile import TemporaryDirectory

from shapes import MODELS, write_config

from deixis.devices.profile import device_names
from deixis.export.planning import plan


def cell(model: Path, device: str) -> str:
    """The best precision with the model's own frames, or else the most frames at int4."""
    found = plan(model, device)
    for frames in (found.frames, 16, 8, 4, 1):
        if frames <= found.frames and (fewer := plan(model, device, frames=frames)).fits:
            return f"{fewer.precision}, {frames}"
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
