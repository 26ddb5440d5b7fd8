"""Remember which of a bundle's files have matched their hashes, so that a later load need not read them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from deixis.runtime.bundle.manifest import Manifest
from deixis.runtime.system.atomic import replacing
from deixis.runtime.system.cache import cache_folder
from deixis.runtime.system.hashing import Stamp, digest


def recall_checked(folder: Path, manifest: Manifest) -> dict[str, Stamp]:
    """Each file as it was when it last matched. Windows keeps no time that a write is sure to change."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        stored = json.loads(_record(folder, manifest).read_bytes()) if os.name == "posix" else {}
        return {name: Stamp(*stamp) for name, stamp in stored.items()}
    return {}


def remember_checked(folder: Path, manifest: Manifest, stamps: Mapping[str, Stamp]) -> None:
    """If the cache can't be written, the files are just read again next time."""
    with suppress(OSError), replacing(_record(folder, manifest)) as partial:
        partial.write_text(json.dumps(stamps), encoding="utf-8")


def _record(folder: Path, manifest: Manifest) -> Path:
    hashes = {name: record.sha256 for name, record in manifest.files.items()}
    return cache_folder() / "checked" / f"{digest(str(folder.resolve()), hashes)[:24]}.json"
