"""The gate passes a sound bundle, and fails each seeded fault by name."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from deixis.errors import InputError
from deixis.export.backends.onnx import writer as onnx_writer
from deixis.export.graphs.layers import Layers
from deixis.export.pipeline import export
from deixis.models.checkpoint.lora import Lora
from deixis.models.source import Source
from deixis.parity.gate import parity
from deixis.runtime.backends.onnx.cpu_runner import OnnxRunner
from deixis.runtime.bundle.files import open_bundle
from deixis.runtime.bundle.manifest import read_manifest, write_manifest
from deixis.runtime.bundle.replay import Verification
from deixis.runtime.bundle.stored_verdict import stored_verdict
from deixis.runtime.generate.answerer import Answerer
from deixis.runtime.model import Model
from support.clips import MEDIA, needs_media, write_lines
from support.command import WITHOUT_TORCH
from support.tiny import edit_json, edit_tensors, make_adapter


@pytest.mark.parametrize("count", [300, pytest.param(900, marks=pytest.mark.slow)])
def test_a_sound_bundle_passes(deixis, sound, questions, third, copy, count):
    """The default tolerance takes all 900 questions to decide."""
    folder, asked = copy(sound), [questions] if count == 900 else [third, "--tolerance", 4]
    status, out, _ = deixis("parity", folder, *asked, "--json")
    result = json.loads(out)
    assert (status, result["verdict"], result["questions"]) == (0, "pass", count)
    assert min(result["accuracy_reference"], result["accuracy_bundle"]) > 85
    assert result["agreement"] >= 97 and 0 < result["kl_mean"] < 0.01
    assert f"Parity: pass, on {count} questions" in deixis("verify", folder)[1]


def test_too_few_questions_are_inconclusive(deixis, sound, few, copy):
    status, out, _ = deixis("parity", copy(sound), few)
    assert status == 3 and "Verdict: inconclusive" in out and "would decide it" in out


def leave_out_the_lora(monkeypatch):
    monkeypatch.setattr(Lora, "apply", lambda self, name, base: base)


def swap_the_colour_channels(monkeypatch, tensor=Source.tensor):
    def swapped(self, name):
        return tensor(self, name)[:, ::-1] if name == "vision.patch.weight" else tensor(self, name)

    monkeypatch.setattr(Source, "tensor", swapped)


def flatten_the_joints_by_axis(monkeypatch, build=onnx_writer.build_adapter):
    monkeypatch.setattr(
        onnx_writer, "build_adapter", lambda g, a, w: setattr(a, "by_axis", True) or build(g, a, w)
    )


def leave_out_the_hand_tokens(monkeypatch):
    monkeypatch.setattr(Model, "has_token", lambda *_: False)


def delay_the_hand_tokens(monkeypatch):
    def late(method):
        def call(self, sampled, *args):
            hands = [None, *(sample.hand for sample in sampled.samples)]
            samples = tuple(
                replace(sample, hand=hand) for sample, hand in zip(sampled.samples, hands, strict=False)
            )
            return method(self, replace(sampled, samples=samples), *args)

        return call

    monkeypatch.setattr(Model, "prompt", late(Answerer.prompt))
    monkeypatch.setattr(Model, "joints", late(Answerer.joints))


@pytest.mark.parametrize(
    ("plant", "part"),
    [
        (leave_out_the_lora, "decoder"),
        (swap_the_colour_channels, "vision encoder"),
        (flatten_the_joints_by_axis, "keypoint adapter"),
        (leave_out_the_hand_tokens, "gate or prompt"),
        (delay_the_hand_tokens, "gate or prompt"),
    ],
)
def test_a_fault_fails(checkpoint, trained, few, tmp_path, monkeypatch, plant, part):
    """The export's own check is switched off, since it would stop the first three."""
    monkeypatch.setattr(Verification, "require", lambda *_: None)
    plant(monkeypatch)
    export(checkpoint, tmp_path / "bundle", adapter=trained, hands="none")
    result = parity(tmp_path / "bundle", few)
    assert (result.comparison.verdict, result.blame.part) == ("fail", part)


@pytest.mark.parametrize("tau", [0.1, 0.8])
def test_a_wrong_tau_fails(deixis, sound, few, copy, tau):
    manifest = read_manifest(folder := copy(sound))
    write_manifest(
        folder, manifest.model_copy(update={"hands": manifest.hands.model_copy(update={"tau": tau})})
    )
    status, out, _ = deixis("parity", folder, few)
    assert status == 1 and "To blame: the gate or prompt" in out


def test_fp16_norms_over_a_large_activation_fail(checkpoint, trained, few, copy, tmp_path, monkeypatch):
    """Every write to the residual stream is made 256 times as large, which its norms undo in fp32."""
    writers = (
        "embed_tokens",
        "modality_projection",
        "o_proj.weight",
        "o_proj.bias",
        "o_proj.lora_B",
        "down_proj",
    )
    loud, adapter = copy(checkpoint), copy(trained)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    for path in (loud / "model.safetensors", adapter / "adapter_model.safetensors"):
        edit_tensors(
            path, lambda s: [t.mul_(256) for name, t in s.items() if any(w in name for w in writers)]
        )
    edit_tensors(
        adapter / "keypoint_adapter.safetensors",
        lambda s: [s[f"fc2.{x}"].mul_(256) for x in ("weight", "bias")],
    )

    def verdict():
        export(loud, tmp_path / "bundle", adapter=adapter, precision="fp16", hands="none")
        return parity(tmp_path / "bundle", few, tolerance=10)

    def half_norm(self, value, weight, eps):
        graph = self.graph
        squares = graph.cast(graph.op("Mul", value, value), np.float16)
        mean = graph.op("ReduceMean", graph.cast(squares, np.float32), graph.constant([-1]))
        return graph.op("Mul", graph.op("Div", value, graph.op("Sqrt", mean)), weight)

    healthy = verdict().comparison
    assert healthy.verdict == "pass" and healthy.accuracy_bundle > 85
    monkeypatch.setattr(Verification, "require", lambda *_: None)
    monkeypatch.setattr(Layers, "_rms_norm", half_norm)
    broken = verdict()
    assert (broken.comparison.verdict, broken.blame.part) == ("fail", "decoder")


def test_nan_fails(deixis, sound, few, copy, monkeypatch, tmp_path):
    monkeypatch.setattr(
        OnnxRunner, "_run_adapter", lambda _, joints: np.full((len(joints), 128), np.nan, np.float32)
    )
    status, out, _ = deixis("parity", copy(sound), few, "--json", "--report", tmp_path / "report.html")
    result = json.loads(out)
    assert (status, result["kl_mean"], result["blame"]["part"]) == (1, None, "keypoint adapter")
    assert "NaN or infinity" in (tmp_path / "report.html").read_text()


def test_a_saved_reference_needs_no_torch_and_no_checkpoint(sound, few, copy, tmp_path, monkeypatch):
    folder, reference = copy(sound), tmp_path / "reference"
    expected = parity(folder, few, reference=reference).comparison
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="Pass --model and --adapter"):
        parity(folder, few)
    words = [
        "parity",
        folder,
        copy(few.parent) / few.name,
        "--reference",
        reference,
        "--json",
        "--report",
        "r.html",
    ]
    run = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *words], capture_output=True, cwd=tmp_path)
    assert (json.loads(run.stdout)["kl_mean"], run.returncode) == (expected.kl_mean, 3)


def test_a_reference_for_something_else_is_refused(sound, bundle, checkpoint, trained, few, copy, tmp_path):
    folder, reference, moved = copy(sound), tmp_path / "reference.npz", copy(few.parent) / few.name
    parity(folder, few, reference=reference)
    before = reference.read_bytes()
    (moved.parent / json.loads(few.read_text().splitlines()[0])["keypoints"]).write_text("")
    edit_json((other := copy(trained)) / "hint.json", tau=0.6)
    for message, words, settings in [
        ("other weights", (copy(bundle), few), {"frames": 2}),
        ("other questions", (folder, moved), {}),
        ("other settings", (folder, few), {"tau": 0.7}),
        ("other settings", (folder, few), {"frames": 1}),
        ("not a reference file", (folder, few), {"reference": few}),
        (
            "not what the bundle was exported from",
            (folder, few),
            {"reference": tmp_path / "new", "adapter": other},
        ),
    ]:
        with pytest.raises(InputError, match=message):
            parity(*words, **{"reference": reference, **settings})
    assert reference.read_bytes() == before


def test_another_processor_config_makes_another_model(sound, checkpoint, trained, few, copy, tmp_path):
    edit_json((other := copy(checkpoint)) / "preprocessor_config.json", image_mean=[0.4] * 3)
    with pytest.raises(InputError, match="not what the bundle was exported from"):
        parity(sound, few, reference=tmp_path / "new", model=other)


def test_the_verdict_is_tied_to_the_bundle(sound, bundle, checkpoint, few, copy):
    folder, other = copy(sound), copy(bundle)
    parity(folder, few)
    assert stored_verdict(open_bundle(folder)).verdict == "inconclusive"
    (other / "parity.json").write_bytes((folder / "parity.json").read_bytes())
    assert stored_verdict(open_bundle(other)) is None
    export(checkpoint, folder, hands="none")
    assert not (folder / "parity.json").exists()


def test_the_report(sound, few, copy, tmp_path, monkeypatch):
    rows = [json.loads(line) for line in few.read_text().splitlines()]
    sly = [row | {"id": f"<script>{row['id']}", "task": '"><img src=//x>'} for row in rows]
    questions = write_lines(copy(few.parent) / "sly.jsonl", *map(json.dumps, sly))
    leave_out_the_hand_tokens(monkeypatch)
    comparison = parity(copy(sound), questions, report=tmp_path / "report.html").comparison
    page, flips = (tmp_path / "report.html").read_text(), round(60 * (1 - comparison.agreement / 100))
    assert (
        page.count("<article") == flips > 5
        and page.count("data:image/jpeg") == page.count("<img") == 2 * flips
    )
    assert "<script" not in page and "&lt;script&gt;" in page and "http:" not in page and "https:" not in page
    with pytest.raises(InputError, match="didn't write it"):
        parity(sound, few, report=questions)


@needs_media
def test_without_keypoints_both_sides_get_the_estimators_hands(
    deixis, hand_bundle, checkpoint, adapter, copy, tmp_path, hand_models, monkeypatch
):
    monkeypatch.setenv("DEIXIS_HAND_MODELS", str(hand_models))
    row = {
        "video": str(MEDIA / "hands" / "ego_objects_table.png"),
        "question": "?",
        "options": "a|b",
        "answer": "a",
    }
    questions = write_lines(tmp_path / "questions.jsonl", json.dumps(row))
    comparison = parity(copy(hand_bundle), questions).comparison
    assert comparison.prompts_differing == 0 and comparison.kl_mean < 1e-3
    scores = []
    for tau in (0.5, 1):
        deixis("eval", checkpoint, questions, "--adapter", adapter, "--tau", tau, "-o", tmp_path / "replies")
        scores.append(json.loads((tmp_path / "replies").read_text())["option_probs"])
    assert scores[0] != scores[1]


@pytest.mark.parametrize("intro", ["", "These are {count} frames.\n"])
def test_stream_measures_what_the_live_prompt_costs(checkpoint, few, tmp_path, intro):
    adapter = make_adapter(tmp_path / "adapter", hint={"joints": "wrist", "intro": intro})
    export(checkpoint, tmp_path / "bundle", adapter=adapter, precision="fp32", hands="none")
    result = parity(tmp_path / "bundle", few, stream=True)
    assert result.comparison.kl_mean > 1e-4 if intro else result.comparison.kl_mean < 1e-9
    assert any("live prompt" in note for note in result.notes) == bool(intro)
