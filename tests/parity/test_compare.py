"""`compare` agrees with `parity`, computes one reference, and resumes."""

import json

import pytest

from deixis.errors import InputError
from deixis.export.pipeline import export
from deixis.parity import compare as library
from deixis.parity import gate
from deixis.parity.verdict.ranking import Row, rank
from support.clips import numbered


@pytest.fixture(scope="module")
def coarse(tmp_path_factory, checkpoint, trained):
    folder = tmp_path_factory.mktemp("coarse") / "bundle"
    return export(checkpoint, folder, adapter=trained, precision="int4", hands="none").bundle.folder


def test_it_agrees_with_parity_and_resumes_with_one_reference(
    deixis, sound, coarse, few, tmp_path, monkeypatch
):
    references, compute, timed, time = [], gate._compute_reference, [], library._timed
    monkeypatch.setattr(gate, "_compute_reference", lambda *args: references.append(1) or compute(*args))

    def killed_once(bundle, *args):
        timed.append(bundle.folder)
        if len(timed) == 2:
            raise InputError("Killed.")
        return time(bundle, *args)

    monkeypatch.setattr(library, "_timed", killed_once)
    words = "compare", few, sound, coarse, "--reference", tmp_path / "r.npz", "--tolerance", 30
    assert deixis(*words)[0] == 2
    status, out, _ = deixis(*words, "--json", "--report", tmp_path / "page.html")
    assert (references, timed) == ([1], [sound, coarse, coarse])

    rows = json.loads(out)["bundles"]
    for row, folder in zip(rows, (sound, coarse), strict=True):
        alone = gate.parity(folder, few, reference=tmp_path / "r.npz", tolerance=30).comparison
        assert [row[key] for key in ("accuracy", "agreement", "kl_mean", "verdict")] == [
            *(alone.accuracy_bundle, alone.agreement, alone.kl_mean, alone.verdict)
        ]
        assert (
            row["name"] == f"{folder.parent.name}/bundle"
            and min(row["question_seconds"], row["cold_seconds"]) > 0
        )
        assert row["peak_memory_gb"] < 0.5  # This process, which holds torch, has more.
    assert status == 0 and rows[0]["bits"] > rows[1]["bits"] and rows[0]["bytes"] > rows[1]["bytes"]
    page = (tmp_path / "page.html").read_text()
    assert (
        page.count("<circle") == 4
        and "deixis compare few.jsonl" in page
        and str(tmp_path.parents[1]) not in page
    )


def test_no_timing_is_resumed_from_a_clip_that_has_been_replaced(sound, coarse, few, tmp_path, monkeypatch):
    timed, figures = [], {"cold_seconds": 1, "question_seconds": 1, "peak_memory_gb": 1}

    def killed_at_the_second(bundle, *_):
        timed.append(bundle.folder)
        if bundle.folder == coarse:
            raise InputError("Killed.")
        return figures

    monkeypatch.setattr(library, "_timed", killed_at_the_second)
    for frames in (40, 41):
        with pytest.raises(InputError, match="Killed"):
            library.compare(few, [sound, coarse], video=numbered(tmp_path / "clip.mp4", frames))
    assert timed == [sound, coarse] * 2


def test_bundles_of_other_weights_are_refused_before_any_work(deixis, sound, bundle, few):
    status, _, err = deixis("compare", few, sound, bundle)
    assert status == 2 and "no common reference" in err and "Asking" not in err


def test_the_best_has_the_best_verdict_and_then_is_the_fastest():
    def row(name, verdict, seconds):
        return Row(
            **dict.fromkeys(Row.__annotations__, 0)
            | {"name": name, "verdict": verdict, "cold_seconds": seconds}
        )

    rows = [
        row("wrong", "fail", 1),
        row("unsure", "inconclusive", 2),
        row("slow", "pass", 4),
        row("fast", "pass", 3),
    ]
    assert [rank(rows[:count], 2).best for count in (1, 2, 3, 4)] == ["wrong", "unsure", "slow", "fast"]
