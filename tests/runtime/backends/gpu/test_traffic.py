"""What crosses between the host and the GPU, counted on the stand-ins for both GPU runners."""

import numpy as np
import pytest
from PIL import Image

from deixis.export.pipeline import export
from deixis.runtime.backends.onnx.sessions import cuda_listed
from deixis.runtime.hands.gate import Gate
from deixis.runtime.hands.hand import Hand
from deixis.runtime.inputs.prompt import Question
from deixis.runtime.inputs.sampled_clip import SampledClip, SampledFrame
from deixis.runtime.model import load
from support import families, stand_in_onnx_cuda
from support.clips import joints

FRAMES, QUESTION, GATE = 32, Question("What is this?", ("a mug", "a pen")), Gate(0.5)
pytestmark = pytest.mark.skipif(cuda_listed(), reason="the counts are the stand-ins'")


@pytest.fixture(scope="module", params=["onnx", "trt"])
def machine(request, tmp_path_factory):
    """A narrow model with InternVL3's real frames: 448 pixels a side, and 256 tokens each."""
    folder = tmp_path_factory.mktemp("traffic")
    case = families.make("internvl-hf", folder, size=448, patch=14, max_position_embeddings=16384)
    settings = {"backend": request.param, "device": "jetson-orin-nano", "precision": "fp16", "hands": "none"}
    export(case.model, folder / "bundle", adapter=case.adapter, **settings)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "onnx":
            yield load_on(stand_in_onnx_cuda.install(patch, folder), folder, "cuda")
        else:
            stand_in = pytest.importorskip("support.stand_in_tensorrt")
            yield load_on(stand_in.StandIn(patch, folder, sm=87).driver, folder, "tensorrt")


def load_on(driver, folder, provider):
    model = load(folder / "bundle", provider=provider)
    model.runner.chunk, model.runner.batch = 1024, 8  # What InternVL3-8B gets on a GPU of 8 GB.
    return model, driver


def counted(driver, work):
    driver.calls, driver.to_host, driver.to_device = [], 0, 0
    work()
    return driver.calls.count("cuStreamSynchronize")


def test_a_cold_clip_and_then_a_question(machine):
    model, driver = machine
    pictures = np.random.default_rng(0).integers(0, 256, (FRAMES, 448, 448, 3), np.uint8)
    samples = (SampledFrame(n, n, pictures[n], Hand(0.9, joints(n)), (448, 448)) for n in range(FRAMES))
    sampled, shape = SampledClip(tuple(samples), FRAMES), model.runner.shape
    ids = model.prompt(sampled, QUESTION, GATE)
    assert len(ids) > FRAMES * 256

    assert counted(driver, lambda: model.logits(sampled, QUESTION, GATE)) == 1
    assert driver.to_host == 4 * shape.vocabulary  # So no visual token came back.
    text, positions = 4 * shape.width * int((ids >= 0).sum()), 4 * len(ids) + 4 * -(-len(ids) // 1024)
    assert driver.to_device == pictures.nbytes + FRAMES * 63 * 4 + text + positions  # So no mask went up.

    other = Question("And that?", QUESTION.options)
    assert counted(driver, lambda: model.logits(sampled, other, GATE)) == 1
    assert driver.to_device < 100 * 4 * shape.width and not any("Alloc" in call for call in driver.calls)


def test_frames_are_encoded_while_the_rest_are_read(machine, tmp_path, monkeypatch):
    model, driver = machine
    for n, picture in enumerate(np.random.default_rng(1).integers(0, 256, (20, 64, 64, 3), np.uint8)):
        Image.fromarray(picture).save(tmp_path / f"{n}.png")
    events, encode = [], model.runner.encode_frames
    monkeypatch.setattr(model.runner, "encode_frames", lambda each: events.append(len(each)) or encode(each))

    def ask():
        settings = {"frames": 20, "progress": lambda stage, done, _: events.append((stage, done))}
        return model.ask(tmp_path, QUESTION.text, QUESTION.options, **settings).option_probs

    answers = []
    assert counted(driver, lambda: answers.append(ask())) == 1
    last = events.index(("Reading frames", 20))
    assert events[:last].count(8) == 2 and [each for each in events if isinstance(each, int)] == [8, 8, 4]
    monkeypatch.setattr(model, "encoding_ahead", lambda: None)
    assert answers == [ask()]


def test_a_dropped_frames_memory_serves_the_next(machine):
    model, driver = machine
    picture = np.zeros((448, 448, 3), np.uint8)
    model.runner.encode_frames([picture])
    counted(driver, lambda: [len(model.runner.encode_frames([picture])) for _ in range(40)])
    model.runner.wait()
    assert not any("Alloc" in call for call in driver.calls)
