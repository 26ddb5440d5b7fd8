"""Open a bundle folder, and refuse it unless every file is as it was exported."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from deixis.errors import InputError
from deixis.runtime.backends.gguf.table import GgufTable
from deixis.runtime.bundle.checked_files import recall_checked, remember_checked
from deixis.runtime.bundle.manifest import Manifest, read_manifest
from deixis.runtime.inputs.prompt import Prompter
from deixis.runtime.system.hashing import Stamp, digest, read_sha256, stamp_of
from deixis.runtime.types import Table

TOKENIZER = "tokenizer.json"
EMBEDDINGS = "embeddings.npy"
GOLDEN = "golden.npz"
VISION = "vision.onnx"
ADAPTER = "adapter.onnx"
DECODER = "decoder.onnx"
HEAD = "head.onnx"
LLM = "model.gguf"
MMPROJ = "mmproj.gguf"
GGUF_ADAPTER = "adapter.gguf"
HANDS_GOLDEN = "hands.npz"
_MAPPED = (".data", ".npy", ".gguf")
_MEND = "Copy the whole bundle again, or export it again."

Flavour = Literal["portable", "cpu", "cuda"]
"""A graph has standard operators alone, or those that ONNX Runtime has fused for one provider."""


def graph_name(portable: str, flavour: Flavour) -> str:
    return portable if flavour == "portable" else portable.replace(".onnx", f".{flavour}.onnx")


def part_name(number: int) -> str:
    """Of one of the graphs that a decoder is split into."""
    return f"decoder.{number}.onnx" if number else DECODER


class BundleChangedError(InputError):
    """A loaded bundle's file was written to."""


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    checked: dict[str, Stamp] = field(default_factory=dict, compare=False, repr=False)
    """Each file as it was when its hash last matched."""

    def path(self, name: str) -> Path:
        if name not in self.manifest.files:
            raise InputError(f"The manifest of {self.folder} lists no {name}. Export the bundle again.")
        if name in self.checked:
            self._check(name)
        return self.folder / name

    def require_unchanged(self) -> None:
        """The weights are mapped, so writing into their files would change the answers.

        A file that was removed, or renamed over, stays mapped as it was.
        """
        for name, path in self._mapped.items():
            with suppress(FileNotFoundError):
                stamp, before = stamp_of(path), self.checked[name]
                if stamp != before and stamp.inode == before.inode:
                    self._check(name)

    @cached_property
    def _mapped(self) -> dict[str, Path]:
        """Their paths are built once, since they are looked at twice for each token of an answer."""
        return {name: self.folder / name for name in self.checked if name.endswith(_MAPPED)}

    def _check(self, name: str) -> None:
        path, record = self.folder / name, self.manifest.files[name]
        if (stamp := stamp_of(path)) == self.checked.get(name):
            return
        if stamp.size != record.bytes or read_sha256(path) != record.sha256:
            if name in self.checked:
                raise BundleChangedError(f"{path} has changed since it was loaded. Start deixis again.")
            raise InputError(f"{path} has changed since the export. {_MEND}")
        self.checked[name] = stamp

    def graph(self, portable: str, flavour: Flavour) -> str:
        """The portable one, if the bundle has none of that flavour."""
        return name if (name := graph_name(portable, flavour)) in self.manifest.files else portable

    def vision_graph(self, flavour: Flavour) -> str:
        return self.graph(VISION, flavour)

    def decoder_graphs(self, flavour: Flavour) -> dict[str, range]:
        """In order, each with its layers. They are the portable ones, if there are none of that flavour."""
        layers = self.manifest.shape.layers
        ends = pairwise(accumulate(self.manifest.decoder_parts or [layers], initial=0))
        return {self.graph(part_name(number), flavour): range(*each) for number, each in enumerate(ends)}

    def prompter(self) -> Prompter:
        tokenizer = self.path(TOKENIZER).read_text(encoding="utf-8")
        manifest = self.manifest
        return Prompter(manifest.layout, tokenizer, manifest.shape.tokens_per_frame, manifest.pixels.group)

    def embeddings(self) -> Table:
        """Mapped, since a prompt reads only a few of its rows."""
        rows, place = np.load(self.path(EMBEDDINGS), mmap_mode="r", allow_pickle=False), self.manifest.table
        rows = np.asarray(rows)  # The same memory, without the cost of a subclass at each lookup.
        return rows if place is None else GgufTable(self.path(LLM), place, self.manifest.shape, rows)

    @property
    def digest(self) -> str:
        """Of the manifest, and so of every file. Settings that its format didn't have yet don't count."""
        return digest(self.manifest.model_dump(mode="json", exclude_unset=True))

    @property
    def bytes(self) -> int:
        return sum(record.bytes for record in self.manifest.files.values())


def open_bundle(folder: str | Path, reread: bool = False) -> Bundle:
    """A file that has matched before and has not been touched since is not read, unless `reread`."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    bundle, known, settled = Bundle(folder, manifest), recall_checked(folder, manifest), dict[str, Stamp]()
    try:
        for name in manifest.files:
            if not (folder / name).is_file():
                raise InputError(f"{folder / name} is missing. {_MEND}")
            stamp = stamp_of(folder / name)
            if known.get(name) == stamp and not reread:
                bundle.checked[name] = stamp
            lasting = stamp.settled  # Asked before the file is read, so that any later write shows.
            bundle._check(name)
            if lasting:
                settled[name] = stamp
    finally:
        if settled != known:  # After a failure too, so that no load trusts a file which has failed.
            remember_checked(folder, manifest, settled)
    return bundle
