"""The papers' families, in every layout, against their own code."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from deixis.calib.finetune import train
from deixis.calib.synth import synthesize
from deixis.errors import InputError
from deixis.export.layerwise import LayerwiseRunner
from deixis.export.pipeline import export
from deixis.models.reference.model import Reference
from deixis.models.source import Source
from deixis.models.training.loop import Training
from deixis.runtime.bundle.replay import replay
from deixis.runtime.inputs.sampling import SamplingRule
from deixis.runtime.model import load
from support import families
from support.compare import compare_case
from support.tiny import edit_json, edit_tensors, make_adapter

EVERY = list(families.MAKERS)


def exported(case, folder, **settings):
    settings = {"adapter": case.adapter, "precision": "fp32", "hands": "none", **settings}
    return export(case.model, folder / "bundle", **settings)


def loaded(case, folder, **settings):
    return load(exported(case, folder, **settings).bundle.folder, provider="cpu")


@pytest.mark.parametrize("name", EVERY)
def test_fp32_matches(cases, name, clip, tmp_path):
    model = loaded(cases(name), tmp_path)
    for hands in (True, False):
        result = compare_case(model, cases(name), clip, 4, hands)
        assert result.ids == result.oracle_ids and (-2 in result.ids) == hands
        assert result.kl < 1e-9
    # torchvision's bicubic rounds otherwise than Pillow's, which the original code uses.
    assert result.pixel_levels.max() < (2.01 if name.endswith("hf") else 1e-3)
    assert model.ask(clip, "Which?", ["a mug", "a pen"], frames=2).letter in "AB"


@pytest.mark.parametrize(
    ("pooling", "newline", "tokens"),
    [("average", "frame", 10), ("max", "grid", 12), ("bilinear", "no_token", 16), ("max", "one_token", 9)],
)
def test_every_pooling_and_newline(clip, tmp_path, pooling, newline, tokens):
    case = families.make("onevision-original", tmp_path, pooling=pooling, newline=newline)
    result = compare_case(model := loaded(case, tmp_path), case, clip)
    assert result.ids == result.oracle_ids and result.kl < 1e-9
    assert model.manifest.shape.tokens_per_frame == tokens
    assert "Took the adapter's" in model.manifest.choices[0]


@pytest.mark.parametrize("name", ["internvl-hf", "onevision-original", "vlm4hoi"])
def test_it_compiles_for_tensorrt(cases, name, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    manifest = exported(cases(name), tmp_path, device="rtx-4060-laptop", precision="int4").bundle.manifest
    assert set(manifest.engines) == {"adapter.engine", "decoder.engine", "head.engine", "vision.engine"}


def test_eva_stops_at_its_39th_block(tmp_path):
    case = families.make("vlm4hoi", tmp_path, layers=40)
    assert Source(case.model, case.adapter).architecture.vision.layers == 39


@pytest.mark.parametrize("name", ["internvl-native", "onevision-hf", "vlm4hoi", "qwen3-vl"])
def test_a_layer_at_a_time_gives_what_the_whole_gives(cases, name, tmp_path, monkeypatch):
    whole = exported(cases(name), tmp_path / "whole", precision="int4")
    monkeypatch.setattr("deixis.export.pipeline.EXPORT_ROOM", 0)
    sliced = exported(cases(name), tmp_path / "sliced", precision="int4")
    assert "a layer at a time" in sliced.verification.provider
    assert sliced.bundle.digest == whole.bundle.digest
    full = replay(sliced.bundle, LayerwiseRunner(sliced.bundle, None))
    expected, *found = (
        {(check.part, check.measure): check.value for check in each.checks}
        for each in (whole.verification, full, sliced.verification)
    )
    assert found[0] == pytest.approx(expected, rel=0.02)
    assert found[1].pop(("whole model", "relative error")) <= sliced.bundle.manifest.limits.logits_error
    assert found[1] == pytest.approx(
        {key: expected[key] for key in expected if key[0] != "decoder"}, rel=0.02
    )


def test_the_reference_lets_each_layer_go(cases):
    case = cases("internvl-hf")
    reference = Reference(Source(case.model, case.adapter), room=0)
    assert np.isfinite(reference.logits(reference.embeddings()[:5])).all()
    held = reference.layer("decoder.0.up").base_layer.weight.untyped_storage().nbytes()
    assert held == 4


@pytest.mark.parametrize("name", ["internvl-native", "onevision-hf", "vlm4hoi", "qwen3-vl"])
def test_training_sees_what_the_export_sees(cases, name, tmp_path):
    questions = synthesize(tmp_path / "set", questions=6, seed=1, per_video=6)
    settings = Training(rank=2, alpha=8, lr=1e-2, batch=8, epochs=2, hidden=8, vision=True)
    adapter = train(cases(name).model, questions, tmp_path / "adapter", settings).adapter
    learnt = load_file(adapter / "adapter_model.safetensors")
    assert {"vis" in key for key, tensor in learnt.items() if "lora_B" in key and tensor.any()} == {
        True,
        False,
    }
    assert exported(cases(name), tmp_path, adapter=adapter).verification.passed


def test_an_adapter_of_one_layout_fits_a_model_of_another(cases):
    source = Source(cases("internvl-hf").model, cases("internvl-peft").adapter)
    assert len(source.loras[0].updates) == 2 * 6 + 2 * 7


def edit_pickle(path, change):
    change(state := torch.load(path))
    torch.save(state, path)


QKV = "vision_model.base_model.model.encoder.layers.1.attn.qkv"
Q = "llama_model.base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        (
            "internvl-hf",
            "model/model.safetensors",
            lambda s: s.pop("language_model.lm_head.weight"),
            "lacks language_model.lm_head.weight",
        ),
        (
            "internvl-peft",
            "model/model.safetensors",
            lambda s: s.pop("vision_model.encoder.layers.1.ls2"),
            "lacks vision_model.encoder.layers.1.ls2",
        ),
        (
            "internvl-peft",
            "model/model.safetensors",
            lambda s: s.update({"mlp1.4.bias": torch.ones(1)}),
            "holds mlp1.4.bias",
        ),
        (
            "internvl-native",
            "model/model.safetensors",
            lambda s: s.pop(f"{QKV}.lora_A.default.weight"),
            "layers.1.attn.qkv",
        ),
        (
            "internvl-native",
            "model/model.safetensors",
            lambda s: [s.pop(k) for k in [*s] if f"{QKV}.lora" in k],
            "lacks the LoRA of .*1.attn.qkv",
        ),
        (
            "internvl-native",
            "model/model.safetensors",
            lambda s: [s.pop(k) for k in [*s] if "lora" in k and "vision" in k],
            "lacks the LoRA of vision_model",
        ),
        (
            "onevision-original",
            "model/model.safetensors",
            lambda s: s.pop("model.norm.weight"),
            "lacks model.norm.weight",
        ),
        (
            "onevision-original",
            "adapter/non_lora_trainables.bin",
            lambda s: s.update({"model.faster_token": torch.ones(1)}),
            "holds model.faster_token",
        ),
        (
            "vlm4hoi",
            "model/eva_vit_g.pth",
            lambda s: s.pop("blocks.1.attn.v_bias"),
            "lacks blocks.1.attn.v_bias",
        ),
        (
            "vlm4hoi",
            "model/eva_vit_g.pth",
            lambda s: s.update({"blocks.0.gamma_1": torch.ones(1)}),
            "holds blocks.0.gamma_1",
        ),
        (
            "vlm4hoi",
            "model/checkpoint_55.pth",
            lambda s: s["model"].pop("llama_proj.bias"),
            "lacks llama_proj.bias",
        ),
        (
            "vlm4hoi",
            "model/checkpoint_55.pth",
            lambda s: [s["model"].pop(f"{Q}.lora_{x}.weight") for x in "AB"],
            "lacks the LoRA of .*1.self_attn.q_proj",
        ),
    ],
)
def test_a_stray_or_missing_tensor_is_named(cases, copy, name, file, change, message):
    folder = copy(cases(name).model.parent)
    (edit_tensors if file.endswith("safetensors") else edit_pickle)(folder / file, change)
    with pytest.raises(InputError, match=message):
        Source(folder / "model", folder / "adapter")


def test_a_native_lora_that_the_config_forgot_is_not_dropped(cases, copy):
    edit_json((folder := copy(cases("internvl-native").model)) / "config.json", use_backbone_lora=0)
    with pytest.raises(InputError, match="vision_model.*lora_A"):
        Source(folder)


def test_vlm4hoi_says_which_of_its_inputs_is_absent(cases, copy):
    (folder := copy(cases("vlm4hoi").model)).joinpath("checkpoint_9.pth").write_bytes(b"")
    with pytest.raises(InputError, match="checkpoint_55.pth, checkpoint_9.pth"):
        Source(folder)
    assert Source(folder / "checkpoint_55.pth").loras
    (folder / "eva_vit_g.pth").unlink()
    with pytest.raises(InputError, match="needs one eva_vit_g.pth"):
        Source(folder / "checkpoint_55.pth")


def test_configs_that_disagree(cases, copy, deixis, tmp_path):
    """The configs can disagree, because the video processor is saved with its class's defaults."""
    folder = copy(cases("internvl-hf").model)
    edit_json(
        folder / "processor_config.json",
        video_processor=json.loads(hf.InternVLVideoProcessor().to_json_string()),
    )
    status, out, err = deixis("export", folder, "--hands", "none", "-o", tmp_path / "bundle")
    manifest = load(tmp_path / "bundle").manifest
    assert status == 0 and (manifest.pixels.size, manifest.pixels.mean) == (56, families.IMAGENET[0])
    assert len(manifest.choices) == 3 and all(choice in err for choice in manifest.choices)
    assert "size is 384. Took 56" in err and "from the image processor" in err
    assert '"Frame-{number}: <img>"' in out and "middles" in out and "question after" in out
    chosen = make_adapter(tmp_path / "adapter", hint=dict(zip(("mean", "std"), families.CLIP, strict=True)))
    architecture = Source(folder, chosen).architecture
    assert architecture.pixels.std == families.CLIP[1] and len(architecture.notes) == 1


@pytest.mark.parametrize("target", [{}, {"device": "jetson-thor"}], ids=["onnx", "trt"])
def test_large_query_and_key_biases_in_fp16(clip, tmp_path, target):
    """The product of Qwen2's queries and keys can overflow fp16. Here it is over 1e5."""
    case = families.make("internvl-hf", tmp_path, key_bias=400, rope_theta=1e9)
    model = loaded(case, tmp_path, precision="fp16", **target)
    assert model.manifest.shape.cache_dtype == "float16"
    assert compare_case(model, case, clip, 8).kl < 1e-4


@pytest.mark.parametrize(
    ("spacing", "start", "last"),
    [("segments", [2, 7, 11, 16], 146), ("middles", [1, 6, 11, 15], 147), ("ends", [0, 4, 9, 14], 149)],
)
def test_the_sampling_rules(spacing, start, last):
    indices = SamplingRule(spacing=spacing).indices(150)
    assert (indices[:4], indices[-1], len(indices)) == (start, last, 32)
