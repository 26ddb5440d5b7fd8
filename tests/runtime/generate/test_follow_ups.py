"""A conversation is in the family's own turns, and a follow-up costs only what is new."""

import io
import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from deixis.export.pipeline import export
from deixis.runtime.backends.runner import Runner
from deixis.runtime.backends.segments import token_count
from deixis.runtime.bundle.files import open_bundle
from deixis.runtime.generate.prefix_cache import PrefixCache
from deixis.runtime.inputs.prompt import Question, Slot, Turn
from deixis.runtime.live.session import MAX_TURNS, Session
from deixis.runtime.model import load
from support.clips import line, marker, write_lines, write_video
from support.live import OPTIONS, fresh, push

FIRST, NEXT = Question("What is this?"), Question("What colour is it?", OPTIONS)


@pytest.fixture
def appended(monkeypatch):
    """The number of tokens in each call of a runner."""
    counts, append = [], Runner.append
    monkeypatch.setattr(
        Runner, "append", lambda self, new, *more: counts.append(token_count(new)) or append(self, new, *more)
    )
    return counts


def added_by(prompter, turn, question):
    before, after = (
        prompter.build(each, [Slot(0, False)], 0)
        for each in (turn.question, replace(question, earlier=(turn,)))
    )
    assert after[: len(before)].tolist() == before.tolist()
    return after[len(before) :].tolist()


def test_the_turns_are_those_of_transformers_template(checkpoint, model):
    processor = AutoProcessor.from_pretrained(checkpoint)
    texts = ("user", FIRST.text), ("assistant", "A mug."), ("user", NEXT.text)
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in texts]
    before, after = (
        processor.apply_chat_template(each, add_generation_prompt=True) for each in (messages[:1], messages)
    )
    expected = processor.tokenizer.encode(after.removeprefix(before), add_special_tokens=False)
    assert added_by(model.prompter, Turn(FIRST, "A mug."), Question(NEXT.text)) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("internvl-hf", "A mug.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"),
        ("vlm4hoi", "A mug.</s><s>[INST] Why? [/INST]"),
    ],
)
def test_the_other_families_turns_are_also_what_older_bundles_get(exported_case, name, expected):
    bundle = exported_case(name, "fp32").bundle
    older = bundle.manifest.model_copy(
        update={"prompt": bundle.manifest.prompt.model_copy(update={"follow_up": ""})}
    )
    assert older.layout == bundle.manifest.layout
    assert older.layout.follow_up.format(answer="A mug.", question="Why?") == expected


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_released_bundle_takes_a_follow_up(version):
    folder = next((Path(__file__).parents[2] / "released" / version).glob("*/manifest.json")).parent
    prompter = open_bundle(folder).prompter()
    assert "mug" in prompter.decode(added_by(prompter, Turn(FIRST, "a mug"), NEXT))


@pytest.mark.parametrize("kind", ["onnx", "gguf", "trt"])
def test_a_follow_up_equals_a_fresh_prefill_and_costs_only_its_own_tokens(kind, request, appended):
    folder = {
        "onnx": lambda: request.getfixturevalue("bundle"),
        "gguf": lambda: request.getfixturevalue("ggufs")("onevision-hf", "fp32").bundle.folder,
        "trt": lambda: request.getfixturevalue("machine")() and request.getfixturevalue("laptop"),
    }[kind]()
    model, first = load(folder), Question("Which?", OPTIONS)
    with Session(model, frames=4) as session:
        for index in range(3):
            push(session, index)
        turn = Turn(first, session.ask(first.text, OPTIONS).result().answer)
        assert session.wait(60)
        appended.clear()
        answer = session.ask(NEXT.text, OPTIONS).result()
        assert answer.earlier_turns == 1
        assert (
            appended[0]
            <= len(model.prompter.build(NEXT, [], 0)) - len(model.prompter.build(Question("?"), [], 0)) + 12
        )
        close = 2e-3 if kind == "trt" else 2e-5
        assert answer.option_probs == pytest.approx(
            fresh(load(folder), answer, replace(NEXT, earlier=(turn,))), abs=close
        )

        turns = (turn, Turn(NEXT, answer.answer))
        for index in range(3, 7):
            push(session, index)
        later = session.ask(first.text, OPTIONS).result()
        assert later.option_probs == pytest.approx(
            fresh(load(folder), later, replace(first, earlier=turns)), abs=close
        )


def test_a_generated_answer_stays_in_the_cache(model, appended):
    cache, prompt = PrefixCache(model.runner), model.prompter.encode("What is this?")
    logits = cache.fill(prompt)
    tokens = [int(step.argmax()) for step, _ in zip(model.decode(logits), range(5), strict=False)]
    model.generate(cache.fill(prompt), 5, cache)
    appended.clear()
    continued = cache.fill([*prompt, *tokens, 7, 8])
    assert appended == [2]
    assert continued == pytest.approx(PrefixCache(model.runner).fill([*prompt, *tokens, 7, 8]), abs=1e-4)
    model.forget()


def test_a_follow_up_about_a_clip_encodes_no_frame_again(bundle, clip, appended, monkeypatch):
    model, history = load(bundle), [(FIRST.text, "A mug.")]
    expected = load(bundle).ask(clip, NEXT.text, OPTIONS, history=history, frames=4)
    first = model.ask(clip, FIRST.text, frames=4, max_tokens=2)
    monkeypatch.setattr(Runner, "encode_frames", lambda *_: pytest.fail("a frame was encoded"))
    answer = model.ask(clip, NEXT.text, OPTIONS, history=history, frames=4)
    assert appended[-1] <= answer.prompt_tokens - first.prompt_tokens and answer.earlier_turns == 1
    assert np.allclose(answer.option_probs, expected.option_probs, atol=2e-5)


def test_the_oldest_turns_go_when_the_context_is_full(checkpoint, clip, tmp_path):
    model = load(export(checkpoint, tmp_path / "bundle", context=512, hands="none").bundle.folder)
    history = [(f"Question {number}?", "word " * 40) for number in range(3000)]
    answer = model.ask(clip, NEXT.text, history=history, frames=2, max_tokens=30)
    assert 512 - 30 - 60 < answer.prompt_tokens <= 512 - 30 and "the oldest 29" in " ".join(answer.notes)
    newest = model.ask(clip, NEXT.text, history=history[-answer.earlier_turns :], frames=2, max_tokens=30)
    assert (newest.answer, newest.prompt_tokens) == (answer.answer, answer.prompt_tokens)


def test_a_session_bounds_its_conversation_and_a_restart_ends_it(bundle):
    with Session(load(bundle), frames=2) as session:
        push(session, 0)
        counts = [session.ask("Which?", OPTIONS).result().earlier_turns for _ in range(MAX_TURNS + 2)]
        assert counts == [*range(MAX_TURNS + 1), MAX_TURNS]
        session.restart()
        push(session, 1)
        assert session.ask("Which?", OPTIONS).result().earlier_turns == 0


def test_the_stream_command_continues_until_it_is_told_to_start_afresh(deixis, bundle, clip, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("Which? | a | b\nAnd? | a | b\n/nwe\n/new\nWhich? | a | b\n")
    )
    _, out, err = deixis("stream", bundle, clip, "--loop", "--frames", 2, "--json")
    assert [json.loads(line)["earlier_turns"] for line in out.splitlines()] == [
        0,
        1,
        0,
    ] and "only command" in err


@pytest.mark.parametrize("kind", ["video", "folder"])
def test_a_follow_up_reads_its_clip_again_only_if_something_has_changed(bundle, tmp_path, kind):
    def write(first):
        pictures = [marker(first + n) for n in range(4)]
        if kind == "video":
            write_video(clip, pictures)
        for n, picture in enumerate(pictures if kind == "folder" else ()):
            Image.fromarray(picture).save(clip / f"{n}.png")
        time.sleep(0.1)  # A file that has only just been written is never trusted.

    def reads(**changes):
        stages, settings = [], {"history": [("What?", "A mug.")], "frames": 3, "keypoints": hands} | changes
        answer = model.ask(clip, NEXT.text, OPTIONS, progress=lambda s, *_: stages.append(s), **settings)
        other._last_read = None
        expected = other.ask(clip, NEXT.text, OPTIONS, **settings)
        assert answer.frames == expected.frames
        assert answer.option_probs == pytest.approx(expected.option_probs, abs=1e-5)
        return "Reading frames" in stages

    model, other = load(bundle), load(bundle)
    clip = tmp_path / ("clip.mp4" if kind == "video" else "")
    hands = write_lines(tmp_path / ".hands.jsonl", line(0, 0.9))
    write(0)
    assert [reads(history=[]), reads(), reads(), reads(history=[])] == [True, False, False, True]
    for changes in ({"frames": 2}, {"tau": 0.95}, {"keypoints": None}, *[{"fps": 2}] * (kind == "folder")):
        assert [reads(**changes), reads(**changes), reads()] == [True, False, True]
    write(100)
    assert [reads(), reads()] == [True, False]
    write_lines(hands, line(0, 0.2))
    assert [reads(), reads()] == [True, False]
