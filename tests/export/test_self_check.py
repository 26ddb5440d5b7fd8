"""The export's own check fails when the result is broken, and names the part."""

import pytest

from deixis.errors import CheckError
from deixis.export.backends.onnx import writer as onnx_writer
from deixis.export.graphs.attention import DecoderAttention
from deixis.export.graphs.layers import Layers
from deixis.export.layerwise import LayerwiseRunner
from deixis.export.pipeline import export
from deixis.models.checkpoint.lora import Lora
from deixis.runtime.backends.onnx.cpu_runner import OnnxRunner
from deixis.runtime.model import load
from support.compare import compare
from support.oracle import Oracle
from support.tiny import edit_tensors


def leave_lora_out_of(part):
    def plant(monkeypatch, apply=Lora.apply):
        monkeypatch.setattr(
            Lora, "apply", lambda s, name, base: base if part in name else apply(s, name, base)
        )

    return plant


def swap_sine_and_cosine_in(flavour):
    def plant(monkeypatch, tables=DecoderAttention._tables.func):
        swapped = property(lambda self: tables(self)[:: -1 if self._layers.flavour == flavour else 1])
        monkeypatch.setattr(DecoderAttention, "_tables", swapped)

    return plant


def flatten_by_axis(monkeypatch, build=onnx_writer.build_adapter):
    monkeypatch.setattr(
        onnx_writer, "build_adapter", lambda g, a, w: setattr(a, "by_axis", True) or build(g, a, w)
    )


def drop_the_mask(monkeypatch, attend=Layers.attend):
    monkeypatch.setattr(Layers, "attend", lambda self, *args: attend(self, *args[:3]))


@pytest.mark.parametrize(
    ("plant", "precision", "part"),
    [
        (leave_lora_out_of("vision"), "int8", "vision encoder"),
        (leave_lora_out_of("text"), "int8", "decoder"),
        (swap_sine_and_cosine_in("portable"), "int8", "decoder"),
        (swap_sine_and_cosine_in("cpu"), "int8", "decoder"),
        (swap_sine_and_cosine_in("cuda"), "int8", "decoder"),
        (flatten_by_axis, "int4", "keypoint adapter"),
        (drop_the_mask, "fp32", "decoder"),
    ],
)
def test_a_broken_export_fails(checkpoint, adapter, tmp_path, monkeypatch, plant, precision, part):
    plant(monkeypatch)
    with pytest.raises(CheckError, match=rf"\({part}: "):
        export(checkpoint, tmp_path / "bundle", adapter=adapter, precision=precision, hands="none")
    assert not list(tmp_path.iterdir())


def test_a_large_models_decoder_is_not_checked_twice_and_its_cpu_vision_still_is(
    checkpoint, tmp_path, monkeypatch
):
    """An fp16 bundle has a vision graph for the CPU, and no such decoder."""
    monkeypatch.setattr("deixis.export.pipeline.EXPORT_ROOM", 0)
    checked, run_all, encode = [], LayerwiseRunner.run_all, LayerwiseRunner._encode_frames
    monkeypatch.setattr(
        LayerwiseRunner, "run_all", lambda s, *a: checked.append(s._flavour) or run_all(s, *a)
    )
    export(checkpoint, tmp_path / "bundle", precision="fp16", hands="none")
    assert checked == ["portable", "cuda"]

    def darkened(runner, pictures):
        return encode(runner, [each // 2 if runner._flavour == "cpu" else each for each in pictures])

    monkeypatch.setattr(LayerwiseRunner, "_encode_frames", darkened)
    with pytest.raises(CheckError, match=r"\(vision encoder: "):
        export(checkpoint, tmp_path / "bundle", precision="fp16", hands="none")


@pytest.mark.parametrize(
    ("plant", "part"),
    [(swap_sine_and_cosine_in("cpu"), "decoder"), (leave_lora_out_of("vision"), "vision encoder")],
)
def test_a_large_models_fault_is_still_named(checkpoint, adapter, tmp_path, monkeypatch, plant, part):
    monkeypatch.setattr("deixis.export.pipeline.EXPORT_ROOM", 0)
    plant(monkeypatch)
    with pytest.raises(CheckError, match=rf"\({part}: "):
        export(checkpoint, tmp_path / "bundle", adapter=adapter, hands="none")


def test_verify_fails_on_a_device_that_computes_wrongly(deixis, bundle, monkeypatch):
    assert deixis("verify", bundle)[0] == 0
    step = OnnxRunner._run_decoder
    monkeypatch.setattr(OnnxRunner, "_run_decoder", lambda *args: step(*args) * 1.01)
    status, out, err = deixis("verify", bundle)
    assert status == 1 and "FAILED" in out and "(decoder: " in err


@pytest.mark.parametrize(
    ("tensor", "layer"),
    [
        ("model.vision_model.encoder.layers.0.mlp.fc1.bias", "vision.0.fc2"),
        ("model.text_model.layers.1.self_attn.v_proj.bias", "decoder.1.v"),
    ],
)
def test_a_layer_that_would_overflow_fp16_is_widened(checkpoint, clip, copy, tmp_path, tensor, layer):
    """An activation beyond fp16 gives NaN logits, which decode as token 0 without end."""
    edit_tensors((folder := copy(checkpoint)) / "model.safetensors", lambda s: s[tensor][:1].fill_(1e5))
    exported = export(folder, tmp_path / "bundle", precision="fp16", hands="none")
    recipe = exported.bundle.manifest.recipe
    assert (recipe[layer], recipe["vision.0.q"]) == ("fp32", "fp16")
    assert any(layer in note for note in exported.notes)
    assert compare(load(tmp_path / "bundle"), Oracle(folder), clip, 2, hands=False).kl < 1e-4
