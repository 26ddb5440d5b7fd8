"""InternVL3.5 and Qwen3-VL, against transformers' own classes and processors."""

import json

import numpy as np
import pytest
import torch

from deixis.errors import InputError
from deixis.export.pipeline import export
from deixis.models.source import Source
from deixis.parity.match import match
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.prompt import Question, Turn
from deixis.runtime.inputs.sampled_clip import sample_clip
from deixis.runtime.live.session import Session
from deixis.runtime.media.opening import open_clip
from deixis.runtime.model import load
from support import clips, families, live, qwen3_vl
from support.compare import EveryThirdMissing, compare_case
from support.oracle import divergence
from support.tiny import edit_json

TEXT = "What is this? 👉\n"
BOTH = ["internvl3.5-hf", "qwen3-vl"]


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return clips.numbered(tmp_path_factory.mktemp("long") / "clip.mp4", 50)


def seen_by_both(model, case, video, frames, hands=True):
    """The sampled clip, and the processor's inputs for its resized frames, with their joints."""
    source = EveryThirdMissing() if hands else None
    sampled = sample_clip(open_clip(video), model.sampling.with_frames(frames), model.pixels, source)
    joints = [each.hand and each.hand.joints for each in sampled.samples]
    pictures, indices = zip(*((each.picture, each.index) for each in sampled.samples), strict=True)
    return sampled, case.inputs(list(pictures), indices, 10, joints, TEXT), joints


def distance(model, case, video, frames, hands=True):
    sampled, inputs, joints = seen_by_both(model, case, video, frames, hands)
    assert model.prompt(sampled, Question(TEXT), Gate(0.5)).tolist() == case.marked_ids(inputs)
    assert (-2 in case.marked_ids(inputs)) == hands
    model.forget()
    return divergence(case.logits(inputs, joints), model.logits(sampled, Question(TEXT), Gate(0.5)))


@pytest.mark.parametrize("frames", [1, 5, 32])
@pytest.mark.parametrize("hands", [True, False])
def test_fp32_matches(cases, exported_case, long_clip, frames, hands):
    intern, qwen = (load(exported_case(name, "fp32").bundle.folder, provider="cpu") for name in BOTH)
    result = compare_case(intern, cases(BOTH[0]), long_clip, frames, hands)
    assert result.ids == result.oracle_ids and result.kl < 1e-9
    assert distance(qwen, cases("qwen3-vl"), long_clip, frames, hands) < 1e-9


def test_the_frames_are_those_that_the_processor_samples(cases):
    case = cases("qwen3-vl")
    for total in (33, 50, 149):
        metadata = qwen3_vl.VideoMetadata(total, fps=30)
        theirs = case.processor.video_processor.sample_frames(metadata, num_frames=32)
        assert Source(case.model).architecture.sampling.indices(total) == theirs.tolist()


@pytest.mark.parametrize("chunk", [512, 7])
def test_gguf_matches(cases, ggufs, long_clip, chunk):
    intern, qwen = (load(ggufs(name, "fp16").bundle.folder, provider="cpu") for name in BOTH)
    qwen.runner.chunk = chunk
    assert compare_case(intern, cases(BOTH[0]), long_clip).kl < 1e-4
    assert max(distance(qwen, cases("qwen3-vl"), long_clip, frames) for frames in (1, 5)) < 1e-4


def test_a_gpu_carries_deepstack_from_engine_to_engine(cases, machine, long_clip, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr("deixis.export.backends.tensorrt.writer.engine_bytes", lambda _: 1)
    case, settings = cases("qwen3-vl"), {"device": "jetson-orin-nano", "precision": "fp32", "hands": "none"}
    bundle = export(case.model, tmp_path / "bundle", adapter=case.adapter, **settings).bundle
    assert bundle.manifest.decoder_parts == (1, 1, 1)
    machine()
    assert distance(load(bundle.folder), case, long_clip, 5) < 1e-9


@pytest.mark.parametrize("name", BOTH)
def test_engines_have_fused_attention_at_the_real_head_sizes(name, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from support.engines import FUSED

    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    case = (
        qwen3_vl.make(tmp_path, {"hidden_size": 144}, (224, 224), head_dim=128, rope_parameters=rope)
        if name == "qwen3-vl"
        else families.make(name, tmp_path, head_dim=128)
    )
    settings = {"adapter": case.adapter, "device": "rtx-4060-laptop", "frames": 4, "hands": "none"}
    bundle = export(case.model, tmp_path / "bundle", **settings).bundle
    assert not bundle.manifest.wide_attention
    assert all(FUSED in bundle.path(f"{part}.engine").read_bytes() for part in ("vision", "decoder"))


@pytest.mark.parametrize(
    ("name", "backend", "size"),
    [
        ("internvl3.5-hf", "onnx", 6),
        *(("qwen3-vl", "onnx", n) for n in (1, 3, 4, 5, 8)),
        ("qwen3-vl", "gguf", 8),
    ],
)
def test_a_live_window_equals_a_fresh_prefill_through_its_slides(exported_case, name, backend, size):
    folder = exported_case(name, "fp32", backend=backend if backend == "gguf" else None).bundle.folder
    model, other = load(folder, provider="cpu"), load(folder, provider="cpu")
    question, within = Question("Which?", live.OPTIONS), 2e-3 if backend == "gguf" else 2e-5
    with Session(model, frames=size) as session:
        for index in range(2 * size + 3):
            live.push(session, index)
            answer = live.afresh(session, question.text)
            assert answer.option_probs == pytest.approx(live.fresh(other, answer, question), abs=within)
        first, second = (session.ask(question.text, live.OPTIONS).result(60) for _ in range(2))
        follow_up = Question(question.text, live.OPTIONS, (Turn(question, first.answer),))
        assert second.option_probs == pytest.approx(live.fresh(other, second, follow_up), abs=within)
        assert session.status().slides >= 2


@pytest.mark.parametrize("precision", ["int4", "w8a8"])
def test_it_is_calibrated_and_rotated(cases, long_clip, tmp_path, precision, monkeypatch):
    monkeypatch.setattr("deixis.calib.stats.prompts._QUESTIONS", 2)
    case, settings = cases("qwen3-vl"), {"calib": long_clip, "frames": 7, "hands": "none"}
    device = "jetson-agx-orin" if precision == "w8a8" else None
    made = export(
        case.model, tmp_path / "b", adapter=case.adapter, precision=precision, device=device, **settings
    )
    assert made.bundle.manifest.rotation and made.bundle.manifest.calibration.longest > 4 * 24
    assert distance(load(tmp_path / "b", provider="cpu"), case, long_clip, 5) < (0.01 if device else 0.1)


@pytest.mark.parametrize("frames", [1, 7])
def test_match_finds_the_resolution_and_the_labels(cases, exported_case, long_clip, copy, tmp_path, frames):
    case, model = cases("qwen3-vl"), load(exported_case("qwen3-vl", "fp32").bundle.folder, provider="cpu")
    sampled, inputs, joints = seen_by_both(model, case, long_clip, frames)
    inputs["logits"] = torch.from_numpy(case.logits(inputs, joints))
    inputs["joints"] = torch.tensor(np.array([each for each in joints if each is not None]))
    inputs["hand_token_id"] = torch.tensor(case.processor.tokenizer.convert_tokens_to_ids(qwen3_vl.HAND))
    torch.save(inputs, sample := tmp_path / "sample.pt")
    lines = (clips.line(each.time, seed=each.index) for each in sampled.samples if each.hand)
    asked = {
        "video": long_clip,
        "question": TEXT,
        "keypoints": clips.write_lines(tmp_path / "k.jsonl", *lines),
    }
    hint = json.loads((case.adapter / "hint.json").read_text())
    wrong = hint | {"resolution": [64, 64], "frames": frames, "hand_open": "Hand ", "system": "Be brief."}
    (adapter := copy(case.adapter)).joinpath("hint.json").write_text(json.dumps(wrong))
    found = match(case.model, sample, adapter=adapter, **asked)
    assert found.mended and found.findings[-1].status == "same", found.findings
    assert found.settings["resolution"] == qwen3_vl.RESOLUTION and "frame_open" not in found.settings


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3-vl", {"model_type": "qwen3_vl_moe"}, "variant MoE"),
        ("qwen3-vl", {"model_type": "qwen3_5"}, "Qwen3.5"),
        ("internvl3.5-native", {"flash_relative_threshold": 0.1}, "variant Flash"),
        ("internvl3.5-native", {"llm_config": {"architectures": ["GptOssForCausalLM"]}}, "variant GPT-OSS"),
        ("internvl3.5-native", {"llm_config": {"architectures": ["Qwen3MoeForCausalLM"]}}, "variant MoE"),
        ("internvl3.5-hf", {"text_config": {"model_type": "qwen3_moe"}}, "variant MoE"),
    ],
)
def test_a_variant_is_refused_by_name(cases, copy, name, change, message):
    edit_json((folder := copy(cases(name).model)) / "config.json", **change)
    with pytest.raises(InputError, match=message):
        Source(folder)


@pytest.mark.parametrize(("name", "message"), [("qwen3-vl", "multiples of 16"), (BOTH[0], "is for Qwen3-VL")])
def test_a_resolution_that_cannot_be_is_refused(cases, tmp_path, name, message):
    (tmp_path / "hint.json").write_text('{"resolution": [100, 64]}')
    with pytest.raises(InputError, match=message):
        Source(cases(name).model, tmp_path)
