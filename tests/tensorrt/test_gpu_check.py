"""`make gpu-check`, rehearsed on the stand-in."""

import gpu_check
import pytest

from support.stand_in_cuda import has_real_driver


def test_it_exports_checks_and_times_each_precision(
    machine, checkpoint, adapter, hand_models, tmp_path, monkeypatch
):
    monkeypatch.setenv("DEIXIS_HAND_MODELS", str(hand_models))
    monkeypatch.setattr("deixis.runtime.machine.cuda_listed", lambda: False)
    machine(sm=87)
    assert (
        gpu_check.main(
            ["--model", str(checkpoint), "--adapter", str(adapter), "--report", str(tmp_path / "report.md")]
        )
        == 0
    )
    rows = [
        line.split(" | ") for line in (tmp_path / "report.md").read_text().splitlines() if "| trt" in line
    ]
    precisions = ("fp16", "int8", "w8a8", "int4")
    assert [(row[0], row[2]) for row in rows] == [(f"| trt {p}", "passed") for p in precisions]
    assert all(len(row) == len(gpu_check.COLUMNS) and float(row[6]) > 0 for row in rows)


def test_a_wrong_engine_is_reported_and_not_timed(machine, jetson, tmp_path):
    machine(sm=87).spoil = lambda name, value: -value if name == "logits" else value
    assert gpu_check.main([str(jetson), "--report", str(tmp_path / "report.md")]) == 1
    assert "FAILED" in (tmp_path / "report.md").read_text().splitlines()[-1]


@pytest.mark.skipif(has_real_driver(), reason="this machine has an NVIDIA driver")
def test_without_a_gpu_there_is_no_report(tmp_path):
    assert gpu_check.main(["--report", str(tmp_path / "report.md")]) == 2
    assert not list(tmp_path.iterdir())
