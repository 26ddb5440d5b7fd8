"""Files as earlier releases wrote them, for a tiny random model. They are never made again."""

from pathlib import Path

import pytest

from deixis.parity.gate import parity
from deixis.runtime.bundle import open_bundle
from deixis.runtime.stored_verdict import stored_verdict
from deixis.runtime.verify import verify


@pytest.mark.parametrize(("version", "kl"), [("v1", 1e-6), ("v2", 1e-3)])
def test_a_bundle_opens_with_its_verdict_and_its_reference(copy, version, kl):
    """The first is in fp32, and the second in int8."""
    folder = copy(Path(__file__).with_name(version))
    assert verify(folder / "bundle").passed and stored_verdict(open_bundle(folder / "bundle")).questions == 3
    found = parity(folder / "bundle", folder / "set" / "questions.jsonl", reference=folder / "reference.npz")
    assert (found.comparison.agreement, found.comparison.prompts_differing) == (100, 0)
    assert found.comparison.kl_max < kl
