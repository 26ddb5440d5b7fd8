"""Run a command in a process of its own, and measure it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DEIXIS = [sys.executable, "-m", "deixis"]


def measured(command: Sequence[Any]) -> dict[str, Any]:
    """The JSON that a process prints, with its seconds and its peak memory. That includes the caller's."""
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        process.returncode = status
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(output) | {"process": time.perf_counter() - started, "peak": peak}


def write_random_apart(name: str, folder: Path, layers: int | None) -> tuple[Path, Path]:
    """`shapes.write_random` in a process of its own, so that its memory is not counted."""
    make = f"import shapes, sys, pathlib; shapes.write_random({name!r}, pathlib.Path(sys.argv[1]), {layers})"
    subprocess.run([sys.executable, "-c", make, folder], check=True)
    return folder / "model", folder / "adapter"
