"""A rotated model is the same function as the plain one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis.errors import InputError
from deixis.export.pipeline import export
from deixis.runtime.bundle.rotation import Rotation
from deixis.runtime.model import load
from support import clips
from support.live import OPTIONS


@given(st.integers(0, 2**32 - 1), st.sampled_from([7, 48, 576, 896, 3584]))
def test_it_is_orthogonal_and_spreads_a_lone_channel(seed, width):
    rows = Rotation(seed=seed, width=width).apply(np.eye(5, width, dtype=np.float32))
    assert rows @ rows.T == pytest.approx(np.eye(5), abs=1e-5)
    assert np.abs(rows).max() <= np.gcd(width, 128) ** -0.5 + 1e-6


def test_a_seed_means_the_same_rotation_in_every_release():
    row = Rotation(seed=0, width=6).apply(np.arange(6, dtype=np.float32))
    assert row.tolist() == pytest.approx([1.2164, -6.2555, -0.0631, 2.9855, 0.1276, 2.3357], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {}),
        ("smolvlm", {"device": "jetson-orin-nano"}),
        ("smolvlm", {"backend": "gguf"}),
        ("internvl-hf", {}),
        ("onevision-hf", {}),
        ("vlm4hoi", {}),
        ("internvl3.5-hf", {}),
        ("qwen3-vl", {}),
    ],
)
def test_unquantized_it_answers_as_the_plain_model(
    name, options, checkpoint, adapter, cases, exported, clip, tmp_path
):
    """The export's self-check also holds it to a KL of 1e-6 from transformers' plain model."""
    model, tuned = (checkpoint, adapter) if name == "smolvlm" else (cases(name).model, cases(name).adapter)
    plain = exported(model, adapter=tuned, precision="fp32").bundle.folder
    made = export(
        model, tmp_path / "bundle", adapter=tuned, precision="fp32", hands="none", rotation=3, **options
    )
    assert made.bundle.manifest.rotation.seed == 3
    keypoints = clips.write_lines(
        tmp_path / "hands.jsonl", clips.line(0), clips.line(1.9, seed=1), clips.line(1, seed=2)
    )
    theirs, ours = (
        load(each, provider="cpu").ask(clip, "Which?", OPTIONS, frames=2, keypoints=keypoints)
        for each in (plain, made.bundle.folder)
    )
    assert any(frame.hand_token for frame in ours.frames)
    assert ours.option_probs == pytest.approx(theirs.option_probs, abs=5e-3 if "backend" in options else 2e-5)


def test_a_model_that_pools_by_the_maximum_is_not_rotated(cases, copy, tmp_path):
    case = cases("onevision-hf")
    (adapter := copy(case.adapter)).joinpath("hint.json").write_text('{"pooling": "max", "joints": "local"}')
    with pytest.raises(InputError, match="largest of several visual tokens"):
        export(case.model, tmp_path / "bundle", adapter=adapter, hands="none", rotation=0)


@pytest.mark.parametrize("value", ["-1", "on", "1.5", str(2**32)])
def test_a_bad_seed_is_refused(deixis, checkpoint, tmp_path, value):
    status, _, err = deixis("export", checkpoint, "--rotation", value, "-o", tmp_path / "bundle")
    assert status == 2 and "auto, off or a seed" in err
