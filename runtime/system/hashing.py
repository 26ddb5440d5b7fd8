"""SHA-256 hashes of files and of plain data."""

import hashlib
import json
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_SECOND = 10**9


class Stamp(NamedTuple):
    """What a file system tells of a file. No program can write to the file and set `changed` back."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @property
    def settled(self) -> bool:
        """Whether a write from now on would get another time. Some disks keep only every other second."""
        latest = max(self.modified, self.changed)
        return time.time_ns() - latest > (3 * _SECOND if latest % _SECOND == 0 else _SECOND // 20)


def stamp_of(path: Path) -> Stamp:
    found = path.stat()
    return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def stamps_of(paths: Iterable[Path]) -> tuple[Stamp, ...] | None:
    """They are the same only while the files are. It is None if a write could still go unseen."""
    stamps = tuple(map(stamp_of, paths))
    return stamps if all(stamp.settled for stamp in stamps) else None


def sha256(path: Path) -> str:
    """A process reads a file only once, unless that has changed."""
    stamp = stamp_of(path)
    return _remembered(path.absolute(), stamp) if stamp.settled and path.is_file() else read_sha256(path)


@lru_cache(maxsize=1 << 17)
def _remembered(path: Path, stamp: Stamp) -> str:
    return read_sha256(path)


def read_sha256(path: Path) -> str:
    state = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def digest(*values: object) -> str:
    """A hash of plain data."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
