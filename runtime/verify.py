"""Check a bundle on this machine."""

from pathlib import Path

from deixis.runtime.backends.backend import Provider
from deixis.runtime.backends.registry import open_unchecked
from deixis.runtime.bundle.files import open_bundle
from deixis.runtime.bundle.replay import Verification, replay
from deixis.runtime.types import Progress, quiet


def verify(
    bundle: str | Path, *, provider: Provider = "auto", threads: int | None = None, progress: Progress = quiet
) -> Verification:
    """Checks every file's hash, then replays the golden data."""
    opened = open_bundle(bundle, reread=True)
    return replay(opened, open_unchecked(opened, provider, threads, progress), progress)
