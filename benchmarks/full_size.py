"""Export a random checkpoint of a paper's model at its real size, and measure it beside the planner."""

import argparse
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil
from PIL import Image
from processes import DEIXIS, write_random_apart

from deixis.devices.profile import read_device
from deixis.runtime.backends.tensorrt.engines import engine_name
from deixis.runtime.bundle.files import Bundle
from deixis.runtime.bundle.manifest import read_manifest
from support.engines import FUSED, reserved_bytes

GB = 2**30


def with_children(*words: object) -> tuple[dict[str, Any], float, float]:
    """A command's result, its seconds, and the peak resident GB of it and its children together."""
    started, peak = time.monotonic(), 0
    with TemporaryFile() as out:
        child = psutil.Popen([*DEIXIS, *map(str, words), "--json"], stdout=out)
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (child, *child.children(recursive=True))))
            time.sleep(0.05)
        if child.returncode:
            raise SystemExit(f"This failed: deixis {' '.join(map(str, words))}")
        out.seek(0)
        return json.load(out), time.monotonic() - started, peak / GB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It needs 40 GB. The checkpoint there is reused.")
    parser.add_argument("--model", default="InternVL3-8B")
    parser.add_argument("--layers", type=int, help="Fewer, for a rehearsal.")
    parser.add_argument("--devices", nargs="*", default=["cpu", "rtx-4060-laptop"])
    args = parser.parse_args()
    model, adapter = write_random_apart(args.model, args.folder, args.layers)
    Image.linear_gradient("L").save(photo := args.folder / "photo.png")
    for device in args.devices:
        bundle = args.folder / device
        given = [model, "--adapter", adapter, "--device", device]
        given += ["--precision", "int4", *(["--frames", 1] if device == "cpu" else [])]
        plan = with_children("plan", *given)[0]
        result, seconds, peak = with_children("export", *given, "--hands", "none", "-o", bundle)
        stored = sum(path.stat().st_size for path in bundle.glob("*.data" if device == "cpu" else "*.engine"))
        print(f"{device}: export {seconds:.0f} s, peak {peak:.1f} GB (planned {plan['export_gb']:.1f})")
        print(f"  weights {stored / GB:.2f} GB (planned {plan['parts_gb']['weights']:.2f})")
        print(
            f"  bundle {result['bytes'] / GB:.2f} GB, KL {result['verification']['checks'][-1]['value']:.2g}"
        )
        if device != "cpu":
            opened = Bundle(bundle, read_manifest(bundle))
            for graph in (name for name in opened.manifest.files if name.endswith(".onnx")):
                fused = FUSED in opened.path(engine_name(graph)).read_bytes()
                reserved = max(reserved_bytes(opened, graph, read_device(device).sm)) / 1e6
                print(f"  {graph}: reserves {reserved:.0f} MB{', with fused attention' * fused}")
            print(f"  chunks of {opened.manifest.shape.chunk}, batches of {opened.manifest.shape.batch}")
        else:
            answer, seconds, peak = with_children("ask", bundle, photo, "What is this?", "--max-tokens", 4)
            planned = plan["memory_gb"] - plan["parts_gb"]["system"] - plan["parts_gb"]["second KV cache"]
            print(f"  ask {seconds:.0f} s ({answer['seconds']:.0f} s answering), ", end="")
            print(f"peak {peak:.1f} GB (planned {planned:.1f})")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
