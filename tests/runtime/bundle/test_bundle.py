import json
import os
import time

import pytest
from pydantic import ValidationError

from deixis.errors import InputError
from deixis.runtime.bundle import files
from deixis.runtime.bundle.files import open_bundle
from deixis.runtime.bundle.manifest import Manifest
from support.tiny import edit_json


def test_any_changed_or_missing_file_is_named(bundle, copy):
    folder = copy(bundle)
    for name in open_bundle(folder).manifest.files:
        whole = (folder / name).read_bytes()
        (folder / name).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(InputError, match=f"{name} has changed"):
            open_bundle(folder)
        (folder / name).unlink()
        with pytest.raises(InputError, match=f"{name} is missing"):
            open_bundle(folder)
        (folder / name).write_bytes(whole)


def test_a_second_load_reads_nothing_and_still_refuses_a_change(bundle, copy, monkeypatch):
    folder, read, reads = copy(bundle), files.read_sha256, []
    monkeypatch.setattr(files, "read_sha256", lambda path: reads.append(path) or read(path))
    time.sleep(0.1)  # A file that has only just been written is not remembered.
    count = len(open_bundle(folder).manifest.files)
    open_bundle(folder)
    assert len(reads) == count
    open_bundle(folder, reread=True)
    assert len(reads) == 2 * count

    before = (path := folder / "decoder.onnx.data").stat()
    with path.open("r+b") as file:
        file.write(b"other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="has changed since the export"):
        open_bundle(folder)


def test_a_file_that_the_disk_has_spoilt_is_not_trusted_once_verify_has_found_it(bundle, copy, monkeypatch):
    folder = copy(bundle)
    time.sleep(0.1)
    open_bundle(folder)
    monkeypatch.setattr(files, "read_sha256", lambda _: "other")
    for reread in (True, False):
        with pytest.raises(InputError, match="has changed since the export"):
            open_bundle(folder, reread)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99, "new": 1}, "format 99.*Upgrade deixis"),
        ({"precision": "int8"}, "changed since the export"),
        ({"format": "other"}, "not a deixis bundle"),
    ],
)
def test_a_changed_manifest(bundle, copy, changes, message):
    edit_json((folder := copy(bundle)) / "manifest.json", **changes)
    with pytest.raises(InputError, match=message):
        open_bundle(folder)


def test_a_manifest_that_was_only_saved_again_opens(bundle, copy):
    path = copy(bundle) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4).replace("\n", "\r\n"), "utf-8-sig")
    assert open_bundle(path.parent).manifest == open_bundle(bundle).manifest


@pytest.mark.parametrize("name", ["../outside", "/etc/hosts", "a/b", "..", "C:\\x"])
def test_no_path_leaves_the_folder(model, name):
    fields = model.manifest.model_dump()
    with pytest.raises(ValidationError):
        Manifest.model_validate(fields | {"files": {name: {"bytes": 0, "sha256": ""}}})


def test_a_bundle_names_no_folder_of_the_machine_that_made_it(bundle, checkpoint):
    assert not any(str(checkpoint.parent).encode() in file.read_bytes() for file in bundle.iterdir())
