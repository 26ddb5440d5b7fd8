"""Calibrate some layers of a random model at its real size, and estimate the whole model's time from them."""

import argparse
import resource
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from processes import write_random_apart

from deixis.export.pipeline import export

_ROUNDING, _ENCODING = "Calibrating the decoder", "Encoding the calibration videos"


class Calibrated(Exception):
    """The rest of the export is not measured here."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoint. Give the run an empty cache.")
    parser.add_argument("calib", type=Path)
    parser.add_argument("--model", default="InternVL3-8B")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--precision", default="w8a8")
    args = parser.parse_args()
    model, adapter = write_random_apart(args.model, args.folder, args.layers)
    seconds, last = defaultdict[str, float](float), ["Starting", time.process_time()]

    def progress(stage: str, done: int, total: int) -> None:
        seconds[last[0]] += (now := time.process_time()) - last[1]
        last[:] = "Rounding the head" if (stage, done + 1) == (_ROUNDING, total) else stage, now
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{stage} {done}/{total}: {now:.0f} s of a core, peak {peak:.1f} GB", flush=True)
        if stage.startswith("Writing"):
            raise Calibrated

    with suppress(Calibrated):
        settings = {"device": "jetson-agx-orin", "precision": args.precision, "calib": args.calib}
        export(model, args.folder / "bundle", adapter=adapter, hands="none", progress=progress, **settings)
    print(*(f"{stage}: {spent:.0f} s" for stage, spent in seconds.items()), sep="\n")
    decoder = (seconds[_ROUNDING] + seconds["Measuring each layer's effect"]) / args.layers
    tower = seconds[_ENCODING] / args.layers
    print(f"Each further layer: about {decoder:.0f} s in the decoder, and {tower:.0f} s in the tower.")


if __name__ == "__main__":
    main()
