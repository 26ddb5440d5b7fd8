import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from deixis.calib.datasets.calibration_set import read_calibration_set, split
from deixis.calib.datasets.questions import read_questions
from deixis.calib.recipe import RECIPES, ranked_recipe
from deixis.calib.stats.prompts import pack
from deixis.calib.synth import synthesize
from deixis.errors import InputError
from deixis.export.pipeline import export
from deixis.models.reference.blocks import Blocks
from deixis.models.reference.runner import ReferenceRunner, answerer_on
from deixis.models.source import Source
from deixis.runtime.hands.gate import Gate
from deixis.runtime.inputs.prompt import HAND, Question
from deixis.runtime.inputs.sampled_clip import sample_clip
from deixis.runtime.media.opening import open_clip
from deixis.runtime.model import load
from deixis.runtime.system import hashing
from deixis.runtime.system.cache import cache_folder
from support.clips import numbered, write_lines
from support.compare import EVERYDAY, EveryThirdMissing, compare
from support.stand_in_torch_gpu import StandInTorchGpu
from support.tiny import edit_tensors

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return synthesize(tmp_path_factory.mktemp("calib") / "set", questions=12, seed=5, convention="local")


@pytest.fixture(scope="module")
def make(tmp_path_factory, checkpoint, adapter, questions):
    def run(calib=questions, **settings):
        folder = tmp_path_factory.mktemp("calibrated") / "bundle"
        return export(checkpoint, folder, adapter=adapter, calib=calib, hands="none", **settings)

    return run


@pytest.fixture(scope="module")
def int4(make):
    return make(precision="int4")


def distance(exported, oracle, clip):
    model = load(exported.bundle.folder, provider="cpu")
    return np.mean([compare(model, oracle, clip, n, question=q).kl for n in (1, 5) for q in EVERYDAY])


@pytest.mark.parametrize("name", ["smolvlm", "internvl-native", "qwen3-vl"])
def test_the_blocks_on_a_pack_give_transformers_logits(cases, checkpoint, adapter, clip, name):
    source = (
        Source(checkpoint, adapter) if name == "smolvlm" else Source(cases(name).model, cases(name).adapter)
    )
    model = answerer_on(ReferenceRunner(source, torch.device("cpu")), source)
    sampled = sample_clip(open_clip(clip), model.sampling.with_frames(3), model.pixels, EveryThirdMissing())
    asked = [Question("What is this?"), Question("What colour is it?")]
    packed = pack(model, [(sampled, question, "") for question in asked])
    assert len(packed.rows) < len(model.prompt(sampled, asked[1], Gate(0.5))) + 20
    assert (packed.kinds == HAND).sum() == len(model.joints(sampled, Gate(0.5))) > 0
    hidden, layers = torch.from_numpy(packed.rows), source.architecture.decoder.layers
    for number in range(layers):
        hidden = Blocks(source, CPU)[number].run(hidden, packed.places(CPU))
    expected = np.stack([model.logits(sampled, question, Gate(0.5)) for question in asked])
    assert np.abs(Blocks(source, CPU)[layers].logits(hidden[packed.answers]).numpy() - expected).max() < 1e-3


def test_calibrated_int4_keeps_its_size_and_beats_rounding_to_nearest(make, int4, oracle, clip, tmp_path):
    manifest = int4.bundle.manifest
    assert int4.bits_per_weight["decoder"] <= 4.6 and {"int4", "int8"} == set(manifest.layers.values())
    assert all(("GPTQ" in scheme) == name.startswith("decoder.") for name, scheme in manifest.recipe.items())
    assert len(manifest.calibration.videos) == 4 and min(manifest.calibration.positions.values()) > 0
    rules = (f'"{name}" = "{precision}"' for name, precision in manifest.layers.items())
    plain = make(None, recipe=write_lines(tmp_path / "same.toml", "[layers]", *rules))
    assert distance(int4, oracle, clip) < 0.8 * distance(plain, oracle, clip)


def test_another_backend_measures_nothing_again_and_a_damaged_cache_is_made_again(make, int4):
    stages = set()
    again = make(precision="int4", progress=lambda stage, *_: stages.add(stage.split()[0]))
    assert not stages & {"Running", "Encoding", "Measuring", "Calibrating"}
    gguf = make(
        backend="gguf", recipe=ranked_recipe("auto", 5), progress=lambda s, *_: stages.add(s.split()[0])
    )
    assert "Calibrating" in stages and not stages & {"Running", "Encoding", "Measuring"}
    assert gguf.bundle.manifest.recipe["decoder.head"] == "Q4_0, GPTQ"
    for file in (cache_folder() / "calibrations").rglob("decoder.1.up.npz"):
        file.write_bytes(file.read_bytes()[:-99])
    assert int4.bundle.digest == again.bundle.digest == make(precision="int4").bundle.digest


def test_a_type_that_calibration_cannot_help_is_refused(make):
    with pytest.raises(InputError, match="rounds Q4_K_M itself"):
        make(backend="gguf", precision="Q4_K_M")


def test_calibrated_int4_is_the_ranked_recipe_in_gguf_too(make):
    made = make(backend="gguf", precision="int4")
    schemes = {scheme for name, scheme in made.bundle.manifest.recipe.items() if name.startswith("decoder.")}
    assert schemes == {"Q4_0, GPTQ", "Q8_0, GPTQ"} and made.bits_per_weight["decoder"] <= 4.6


def test_the_budget_counts_a_scale_for_each_channel(make):
    """All of int8 fits these bits but for its scales."""
    made = make(device="jetson-orin-nano", recipe=ranked_recipe("auto", 8.1))
    assert made.bits_per_weight["decoder"] <= 8.1


def test_static_int8_compiles_and_needs_calibration(make, oracle, clip):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT for RTX has no build for this platform")
    static = make(device="rtx-4060-laptop", precision="w8a8")
    recipe = static.bundle.manifest.recipe
    assert all("static int8 activations" in recipe[name] for name in ("vision.0.fc1", "decoder.0.up"))
    assert all(
        "static int8 activations, per channel, Hadamard" in recipe[n]
        for n in ("vision.0.fc2", "decoder.0.down")
    )
    assert "decoder.engine" in static.bundle.manifest.engines and distance(static, oracle, clip) < 0.01
    with pytest.raises(InputError, match="Pass them as --calib"):
        make(None, device="rtx-4060-laptop", precision="w8a8")


def test_nvfp4_compiles_and_its_simulation_has_the_same_weights(make, oracle, clip):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT for RTX has no build for this platform")
    made = make(device="rtx-5070-laptop", precision="nvfp4")
    engines = made.bundle.manifest.engines
    assert made.bundle.manifest.layers["decoder.0.up"] == "nvfp4" and "decoder.cpu.engine" not in engines
    assert b"__myl_Dyna" in made.bundle.path("decoder.engine").read_bytes()  # It rounds inputs as it runs.
    assert "a simulation of NVFP4" in made.remaining_steps[1] and distance(made, oracle, clip) < 0.1
    with pytest.raises(InputError, match="no precision 'nvfp4'"):
        make(device="rtx-4060-laptop", precision="nvfp4")


def test_the_layer_that_loses_most_by_rounded_inputs_is_exempt(checkpoint, copy, questions, tmp_path):
    def plant(tensors):
        """One input of the first `down` is huge, and means nothing."""
        mlp = "model.text_model.layers.0.mlp"
        tensors[f"{mlp}.up_proj.weight"][0] *= 300
        tensors[f"{mlp}.down_proj.weight"][:, 0] = 0

    edit_tensors((model := copy(checkpoint)) / "model.safetensors", plant)
    size = np.prod(Source(model).architecture.matrix("decoder.0.down"))
    share = 1.01 * size / sum(np.prod(Source(model).architecture.matrix(n)) for n in decoder_blocks(model))
    recipe = replace(RECIPES["w8a8"], exempt_share=share)
    made = export(
        model, tmp_path / "b", device="jetson-agx-orin", recipe=recipe, calib=questions, hands="none"
    )
    layers = made.bundle.manifest.layers
    assert [name for name in decoder_blocks(model) if layers[name] == "int8"] == ["decoder.0.down"]


def decoder_blocks(model):
    return [name for name in Source(model).architecture.linears if name.startswith("decoder.")][:-1]


def test_each_video_is_hashed_once(make, questions, tmp_path, monkeypatch):
    copied, read, reads = (
        shutil.copytree(questions.parent, tmp_path / "set") / questions.name,
        hashing.read_sha256,
        [],
    )
    monkeypatch.setattr(hashing, "read_sha256", lambda path: reads.append(path) or read(path))
    monkeypatch.setattr(hashing.Stamp, "settled", True)
    make(copied, precision="int4")
    videos = [path for path in reads if path.suffix == ".mp4"]
    assert len(videos) == len(set(videos)) == 4


@pytest.mark.parametrize("room", [math.inf, 20_000])
def test_it_runs_on_a_gpu_and_the_cpu_takes_over_from_a_full_one(make, clip, room, tmp_path, monkeypatch):
    monkeypatch.setattr("deixis.calib.stats.prompts._QUESTIONS", 2)
    settings = {"calib": clip, "frames": 2, "device": "jetson-agx-orin"}
    on_cpu = make(**settings)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a stand-in")
    with StandInTorchGpu(room) as gpu:
        made = make(**settings)
    assert made.bundle.manifest.files == on_cpu.bundle.manifest.files
    assert any("finished on the CPU" in note for note in made.notes) == (room < math.inf)
    assert room < math.inf or gpu.ran >= {"linalg_cholesky", "addmm_", "grad", "conv2d"}


def test_a_layer_that_overflows_only_on_the_users_questions_is_widened(checkpoint, clip, copy, tmp_path):
    (word,) = Source(checkpoint).prompter().encode(" zebra")

    def plant(tensors):
        """Only that word fills channel 0, and `v` is very loud on it."""
        text = "model.text_model"
        (
            tensors[f"{text}.embed_tokens.weight"][:, 0],
            tensors["model.connector.modality_projection.proj.weight"][0],
        ) = 0, 0
        tensors[f"{text}.embed_tokens.weight"][word, 0] = 100
        tensors[f"{text}.layers.0.self_attn.v_proj.weight"][0, 0] = 2e4
        tensors[f"{text}.layers.0.self_attn.o_proj.weight"][:, ::32] = 0

    edit_tensors((model := copy(checkpoint)) / "model.safetensors", plant)
    row = {"video": str(clip), "question": "Is it a zebra?", "options": ["yes", "no"], "answer": "A"}
    found = [
        export(
            model, tmp_path / "b", precision="fp16", calib=calib, frames=2, hands="none"
        ).bundle.manifest.layers
        for calib in (None, write_lines(tmp_path / "q.jsonl", json.dumps(row)))
    ]
    assert [layers["decoder.0.v"] for layers in found] == ["fp16", "fp32"]


def test_a_folder_of_videos_gives_long_prompts_and_short(checkpoint, deixis, tmp_path):
    (tmp_path / "videos" / "day 2").mkdir(parents=True)
    numbered(tmp_path / "videos" / "a.mp4", 3), numbered(tmp_path / "videos" / "day 2" / "B.MP4", 40)
    for litter in ("notes.txt", "._a.mp4", "Thumbs.db"):
        (tmp_path / "videos" / litter).write_text("x")
    words = ["--hands", "none", "--calib", tmp_path / "videos", "-o", tmp_path / "bundle"]
    status, out, _ = deixis("export", checkpoint, *words)
    seen = load(tmp_path / "bundle").manifest.calibration
    assert status == 0 and "Calibrated on 2 videos" in out
    assert seen.longest > 32 * 16 and seen.positions["visual"] == (3 + 1 + 32 + 3 + 1) * 16


def test_a_bad_calibration_set_is_refused(questions, tmp_path):
    for path, message in {tmp_path: "holds no videos", questions.parent: "Pass that as --calib"}.items():
        with pytest.raises(InputError, match=message):
            read_calibration_set(path)
    (tmp_path / "a.mp4").write_bytes(b"not a video")
    with pytest.raises(InputError, match="a.mp4 is cut off"):
        read_calibration_set(tmp_path)


@pytest.mark.parametrize("command", ["parity", "eval"])
def test_judging_on_calibration_videos_is_flagged(deixis, int4, questions, tmp_path, command):
    copied = shutil.copytree(questions.parent, tmp_path / "copy") / questions.name
    assert "calibrated on 4 of these 4 videos" in deixis(command, int4.bundle.folder, copied)[2]
    assert (
        "calibrated on"
        not in deixis(
            command, int4.bundle.folder, synthesize(tmp_path / "new", questions=3, convention="local")
        )[2]
    )


def test_a_copy_of_a_calibration_video_is_not_held_out(clip, tmp_path):
    videos = [clip, shutil.copy(clip, tmp_path / "copy.mp4"), numbered(tmp_path / "other.mp4", 3)]
    rows = (
        {"video": str(video), "question": "?", "options": ["a", "b"], "answer": "(A)"} for video in videos
    )
    calibration_set, held = split(read_questions(write_lines(tmp_path / "q.jsonl", *map(json.dumps, rows))))
    assert list(calibration_set.videos) == [clip] and [item.video.name for item in held.items] == [
        "other.mp4"
    ]
