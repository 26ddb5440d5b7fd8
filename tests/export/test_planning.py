"""A plan counts the vision encoder and the build, where memory runs out unforeseen."""

import json
import re
import shlex

import pytest
from shapes import write_config
from transformers import SmolVLMConfig

from deixis.devices.profile import read_device
from deixis.errors import InputError
from deixis.export.pipeline import export
from deixis.export.planning import plan
from deixis.runtime.bundle.files import open_bundle
from deixis.runtime.inputs.prompt import Question, Slot


def config_only(folder, vision_layers=27, **changes):
    """About 8 billion weights, of which the folder holds none."""
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    vision = {"hidden_size": 1024, "num_hidden_layers": vision_layers, "image_size": 448, "patch_size": 14}
    text = {"model_type": "llama", **text, **heads, **changes}
    SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("large"))


def profile(tmp_path, **fields):
    (path := tmp_path / "board.toml").write_text(
        "".join(f"{key} = {value}\n" for key, value in fields.items())
    )
    return path


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("rtx-5090-laptop", "fp16"),
        ("rtx-4090-laptop", "int8"),
        ("jetson-thor", "w8a8"),
        ("jetson-orin-nx", "w8a8"),
        ("rtx-3060-laptop", None),
    ],
)
def test_the_default_is_the_best_that_fits(large, device, precision):
    found = plan(large, device)
    assert (found.precision if found.fits else None) == precision


def test_the_parts_of_a_known_shape(large):
    found = plan(large, "jetson-thor", precision="fp16")
    assert found.parts_gb["KV cache"] * 2**30 == found.context * 28 * 2 * 4 * 128 * 2
    assert found.parts_gb["embedding table"] * 2**30 == 152064 * 3584 * 2
    assert found.context >= 32 * 256 and found.memory_gb == sum(found.parts_gb.values())


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_planned_weights_are_the_bundles(checkpoint, bundles, precision):
    stored = sum((bundles(precision) / f"{part}.onnx.data").stat().st_size for part in ("vision", "decoder"))
    planned = plan(checkpoint, "rtx-4060-laptop", backend="onnx", precision=precision).parts_gb["weights"]
    assert planned * 2**30 == pytest.approx(stored, rel=0.05)


def test_the_advice_fits_and_is_the_nearest(large, tmp_path):
    whole = plan(large, profile(tmp_path, sm=89, memory_gb=10, reserved_gb=0.7), precision="int8")
    device = profile(tmp_path, sm=89, memory_gb=whole.memory_gb - 0.3, reserved_gb=0.7)
    advice = plan(large, device, precision="int8").advice
    frames = int(re.search(r"--precision int4 with --calib, or --frames (\d+)", advice)[1])
    assert plan(large, device, precision="int4").fits
    assert [plan(large, device, precision="int8", frames=n).fits for n in (frames, frames + 1)] == [
        True,
        False,
    ]


def test_room_for_only_the_language_model_is_not_enough(large, tmp_path):
    blind = config_only(tmp_path / "blind", vision_layers=1)
    need = plan(blind, "rtx-4060-laptop", precision="int4").memory_gb
    device = profile(tmp_path, sm=89, memory_gb=need, reserved_gb=0.7)
    assert [plan(each, device, backend="trt", precision="int4").fits for each in (blind, large)] == [
        True,
        False,
    ]


def test_a_build_that_would_not_fit_is_refused_before_any_work(tmp_path):
    large = config_only(tmp_path / "model", vision_layers=1, num_hidden_layers=1)  # Nearly all is its head.
    device = profile(tmp_path, sm=87, memory_gb=6)
    found = plan(large, device, backend="trt", precision="int4")
    assert found.memory_gb < found.device_gb < found.build_gb and not found.fits
    with pytest.raises(InputError, match="Building int4 needs about"):
        export(large, tmp_path / "bundle", device=device)
    assert set(tmp_path.iterdir()) == {device, large}


@pytest.mark.parametrize("device", ["rtx-4060-laptop", "jetson-orin-nx"])
def test_internvl3_8b_fits_with_a_second_cache_and_its_build(tmp_path, device):
    write_config("InternVL3-8B", tmp_path)
    found = plan(tmp_path, device, backend="trt", precision="int4", frames=32)
    assert found.fits and found.parts_gb["second KV cache"] == found.parts_gb["KV cache"] > 0.5
    assert (found.build_gb or 0) < found.device_gb and found.export_gb < 12


def test_a_model_that_fits_only_with_one_cache_is_told_so(deixis, large, tmp_path):
    alone = plan(large, "rtx-4060-laptop", one_cache=True)
    device = profile(tmp_path, sm=89, memory_gb=alone.memory_gb + 0.1, reserved_gb=0.7)
    status, _, err = deixis("plan", large, "--device", device, "--backend", "trt")
    assert status == 1 and "--one-cache" in err
    status, out, _ = deixis("plan", large, "--device", device, "--one-cache")
    assert status == 0 and "--one-cache" in out.splitlines()[-1]


def test_uncalibrated_int4_is_never_chosen_for_the_user(deixis, large, tmp_path):
    status, _, err = deixis("export", large, "--device", "rtx-4060-laptop", "-o", tmp_path / "bundle")
    assert status == 2 and "--calib" in err and "--precision int4" in err and not list(tmp_path.iterdir())
    assert "--calib VIDEOS" in deixis("plan", large, "--device", "rtx-4060-laptop")[1].splitlines()[-1]


def test_int8_saves_no_memory_on_a_jetson(large):
    def weights(device, precision):
        return plan(large, device, precision=precision).parts_gb["weights"]

    assert weights("jetson-agx-orin", "int8") == weights("jetson-agx-orin", "fp16")
    assert weights("rtx-5090-laptop", "int8") < 0.55 * weights("rtx-5090-laptop", "fp16")


def test_the_command(deixis, large, checkpoint, tmp_path, monkeypatch):
    status, out, err = deixis("plan", large, "--device", "jetson-orin-nano", "--json")
    assert (status, json.loads(out)["fits"]) == (1, False) and "No precision fits" in err
    status, out, _ = deixis("plan", checkpoint, "--device", "jetson-orin-nano", "--frames", 8)
    assert status == 0 and "Estimated" in out and "peak while the device builds" in out

    monkeypatch.chdir(tmp_path)
    *words, precision, calib, _, option, folder = shlex.split(out.splitlines()[-1])[2:]
    assert (precision, calib) == ("w8a8", "--calib")
    assert deixis(*words[:-1], option, folder, "--hands", "none")[0] == 0
    bundle = open_bundle("bundle")
    assert bundle.manifest.precision == "fp16"  # With no videos, it takes the best that needs none.
    longest = bundle.prompter().build(Question("word " * 200), [Slot(3599, True)] * 8, 3600)
    assert bundle.manifest.sampling.frames == 8 and len(longest) + 128 < bundle.manifest.shape.context < 2048


def test_speed_is_estimated_and_says_what_limits_it(deixis, large):
    words = "plan", large, "--device", "jetson-agx-orin", "--precision", "fp16", "--json"
    found = json.loads(deixis(*words)[1])["estimate"]
    assert 0.7 * 7.4 < found["cold_seconds"] < 1.6 * 7.4  # 149 TFLOP, at the 20 TFLOPS that Edge-LLM reaches.
    assert 0.5 * 14.5 < found["tokens_per_second"] < 14.5  # 14.1 GB a token, at 204.8 GB/s.
    assert found["question_seconds"] > 0.99 / found["tokens_per_second"] and found["frames_per_second"] > 1
    assert found["limits"]["cold_seconds"] == "arithmetic"
    assert found["limits"]["tokens_per_second"] == "memory bandwidth"


def test_this_machines_cpu_is_measured_and_a_profile_without_rates_plans_memory(deixis, large, tmp_path):
    assert plan(large, "cpu").estimate.cold_seconds > plan(large, "rtx-5090-laptop").estimate.cold_seconds
    status, out, _ = deixis("plan", large, "--device", profile(tmp_path, sm=87, memory_gb=64))
    assert status == 0 and "no estimate of speed" in out and "in all, of 64" in out


def test_every_backend_is_tried_and_one_recommended(deixis, large, tmp_path):
    found = plan(large, "rtx-4090-laptop")
    assert {(each.backend, each.precision) for each in found.options} > {
        ("trt", "fp8"),
        ("gguf", "int4"),
        ("onnx", "fp16"),
    }
    assert (found.backend, found.precision) == (
        "trt",
        "int8",
    ) and "as fast on trt at --precision w8a8 with --calib" in found.reason
    assert "Recommended: trt, int8, because" in deixis("plan", large, "--device", "rtx-4090-laptop")[1]
    named = plan(large, "rtx-4090-laptop", backend="gguf")
    assert {each.backend for each in named.options} == {"gguf"} and named.reason is None
    assert plan(large, "rtx-4090-laptop", precision="Q5_K_M").backend == "gguf"

    options = plan(large, "jetson-orin-nx", precision="int4").options
    needs = {each.backend: each.memory_gb for each in options if each.precision == "int4"}
    small = plan(
        large,
        profile(
            tmp_path,
            sm=87,
            memory_gb=needs["gguf"] + 0.01,
            reserved_gb=read_device("jetson-orin-nx").reserved_gb,
        ),
        precision="int4",
    )
    assert (
        small.backend == "gguf"
        and small.fits
        and "trt, the usual backend for board, doesn't fit" in small.reason
    )


def test_the_plan_counts_the_hand_estimator(large):
    sizes = [
        plan(large, "jetson-thor", hands=name).parts_gb["hand models"]
        for name in ("none", "mediapipe", "wilor")
    ]
    assert sizes[0] == 0 < sizes[1] < 0.1 and 640e6 * 2 / 2**30 < sizes[2] < 2
