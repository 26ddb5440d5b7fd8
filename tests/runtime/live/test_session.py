import gc
import threading
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deixis.errors import CheckError, InputError
from deixis.export.pipeline import export
from deixis.runtime.backends.runner import Interrupted, Runner
from deixis.runtime.backends.segments import token_count
from deixis.runtime.inputs.prompt import Question
from deixis.runtime.live.session import Session
from deixis.runtime.model import load
from support import tiny
from support.clips import marker
from support.live import OPTIONS, afresh, fresh, hands_of, push, until

QUESTIONS = ["What is this?", "What is that thing?", "\nOù ?"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, bundle, checkpoint, cases):
    root, case = tmp_path_factory.mktemp("live"), cases("onevision-hf")
    first = tiny.make_adapter(root / "adapter", hint={"question_position": "first"})
    export(checkpoint, root / "first", adapter=first, precision="fp32", hands="none")
    export(case.model, root / "gguf", adapter=case.adapter, backend="gguf", precision="fp32", hands="none")
    return {"last": bundle, "first": root / "first", "gguf": root / "gguf"}


@pytest.fixture
def own(bundle):
    return load(bundle)


@pytest.mark.parametrize(
    ("kind", "one_cache"), [("last", False), ("last", True), ("first", False), ("gguf", False)]
)
def test_every_answer_is_a_fresh_one_on_its_frames(folders, kind, one_cache):
    """Two sessions share the model. A push that is not waited for races the next step."""
    model, other = load(folders[kind]), load(folders[kind])
    step = st.tuples(
        st.integers(0, 1), st.sampled_from(["push", "push", "race", "race", "restart", *range(3)])
    )

    @settings(max_examples=15)
    @given(st.integers(1, 6), st.lists(step, min_size=12, max_size=30))
    def check(frames, steps):
        sessions = [Session(model, frames=frames, one_cache=one_cache) for _ in range(2)]
        for session in sessions:
            push(session, 0)
        oldest = [0, 0]
        for who, what in [*steps, (0, 0)]:
            session = sessions[who]
            if what == "restart":
                session.restart()
                push(session, first := session.status().pushed, wait=False)
                oldest[who] = first
            elif what in ("push", "race"):
                push(session, session.status().pushed, wait=what == "push")
            else:
                answer = afresh(session, QUESTIONS[what])
                assert 1 <= len(answer.frames) <= frames and answer.frames[0].index >= oldest[who]
                assert [f.hand_token for f in answer.frames] == [f.index % 3 == 2 for f in answer.frames]
                expected = fresh(other, answer, Question(QUESTIONS[what], OPTIONS))
                assert answer.option_probs == pytest.approx(expected, abs=2e-5)
        for session in sessions:
            session.close()

    check()


@pytest.mark.parametrize("kind", ["last", "first", "gguf"])
def test_a_b_a(folders, clip, kind):
    with Session(model := load(folders[kind]), frames=4) as session:
        for index in range(7):
            push(session, index)
        first, second, third = (afresh(session, QUESTIONS[n]) for n in (0, 1, 0))
        assert first.option_probs == third.option_probs != second.option_probs
        model.ask(clip, "Another clip", frames=3, max_tokens=2)
        assert afresh(session, QUESTIONS[0]).option_probs == pytest.approx(first.option_probs, abs=1e-5)


@pytest.mark.parametrize("one_cache", [False, True])
def test_a_question_pays_only_for_itself_and_a_frame_is_prefilled_twice(own, monkeypatch, one_cache):
    rows, append = [], Runner.append
    monkeypatch.setattr(
        Runner, "append", lambda runner, new: rows.append(token_count(new)) or append(runner, new)
    )
    with Session(own, frames=8, one_cache=one_cache) as session:
        ahead, costs = [], set()
        for index in range(24):  # Each has a hand. A gesture that outlives a slide is prefilled again.
            session.push(marker(index), 0.7 * index, hands_of(3 * index + 2))
            assert session.wait(60)
            ahead.append(len(rows))
            rows.clear()
            afresh(session, "What is this?")
            costs |= set(rows)
            rows.clear()
        assert session.status().slides == 4 and [f.index for f in session.status().frames] == [*range(16, 24)]
    assert max(costs) < 45 and sum(ahead) <= 2 * 24
    assert max(ahead) == (5 if one_cache else 2)


def test_text_comes_in_pieces(own):
    with Session(own) as session:
        push(session, 0)
        pieces = list(reply := session.ask("Describe it.", max_tokens=40))
        assert len(pieces) > 20 and "".join(pieces) == reply.result().answer and reply.result().truncated


class Slow:
    """Holds the vision encoder at each frame until the test lets it go on."""

    def __init__(self, model):
        self.entered, self.allowed, encode = (
            threading.Semaphore(0),
            threading.Semaphore(0),
            model.runner._run_vision,
        )

        def held(pixels):
            self.entered.release()
            assert self.allowed.acquire(timeout=30)
            return encode(pixels)

        model.runner._run_vision = held


def test_a_slow_model_gets_fewer_frames_not_older_ones(own, monkeypatch):
    """Behind a slow model, a queue of frames would grow, and its frames grow old."""
    slow, session, held, array = Slow(own), Session(own, frames=8), [], np.array
    monkeypatch.setattr(np, "array", lambda *a, **k: held.append(weakref.ref(made := array(*a, **k))) or made)
    push(session, 0, wait=False)
    for start in (1, 101, 201):
        assert slow.entered.acquire(timeout=30)
        for index in range(start, start + 100):
            push(session, index, wait=False)
        gc.collect()
        assert sum(each() is not None and each().shape == (64, 96, 3) for each in held) <= 3
        slow.allowed.release()
    slow.allowed.release()
    assert session.wait(30)
    status = session.status()
    assert [frame.index for frame in status.frames] == [0, 100, 200, 300]
    assert (status.pushed, status.encoded, status.dropped) == (301, 4, 297)


def test_a_question_interrupts_the_work_on_a_frame(own):
    session = Session(own)
    push(session, 0)
    slow = Slow(own)
    push(session, 1, wait=False)
    assert slow.entered.acquire(timeout=30)
    reply = session.ask("What is this?", OPTIONS)
    slow.allowed.release()
    assert len(reply.result(30).frames) == 1
    slow.allowed.release()
    assert session.wait(30) and (session.status().encoded, session.status().dropped) == (2, 0)


def test_each_question_interrupts_until_the_window_is_stale(own, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("deixis.runtime.live.session.time.monotonic", lambda: now[0])
    session = Session(own)
    push(session, 0)
    slow = Slow(own)
    push(session, 1, wait=False)
    for now[0], frames in ((1, 1), (2, 1), (2.9, 1), (3.1, 2)):
        assert slow.entered.acquire(timeout=30)
        reply = session.ask("What is this?", OPTIONS)
        slow.allowed.release()
        assert len(reply.result(30).frames) == frames


@pytest.mark.parametrize(("kind", "one_cache"), [("last", False), ("last", True), ("gguf", False)])
def test_a_live_question_goes_between_the_steps_of_a_long_clip(folders, clip, kind, one_cache):
    """Neither answer changes, and with two caches the window is never prefilled again."""
    model, other = load(folders[kind]), load(folders[kind])
    expected = other.ask(clip, "Describe it.", frames=4, max_tokens=6)
    with Session(model, frames=4, one_cache=one_cache, stale_after=600) as session:
        for index in range(5):
            push(session, index)
        idle, replies, overdue = afresh(session, "What is this?"), [], []
        assert session.wait(30)
        window, held = session.cache(), session.cache().runner.length

        def ask_live(stage, *_):
            overdue.extend(stage for reply in replies[:-1] if not reply.future.done())
            replies.append(session.ask("What is this?", OPTIONS))
            session.forget()
            assert one_cache or window.runner.length == held

        settings = {"progress": ask_live, "on_text": lambda _: ask_live("Writing")}
        assert model.ask(clip, "Describe it.", frames=4, max_tokens=6, **settings).answer == expected.answer
        assert set(overdue) == ({"Writing"} if one_cache else set())
        for reply in replies:
            assert reply.result(30).option_probs == pytest.approx(idle.option_probs, abs=1e-4)


def test_a_run_of_urgent_jobs_does_not_starve_another(own):
    order, worker = [], own.worker

    def urgent(_):
        order.append("urgent")
        if len(order) < 10:
            worker.submit(urgent, urgent=True)

    with worker.turn():
        worker.submit(lambda _: order.append("other"))
        worker.submit(urgent, urgent=True)
    assert worker.wait(30) and order[:3] == ["urgent", "other", "urgent"]


def test_an_interrupted_prefill_leaves_the_cache_as_it_was(own):
    rows = list(range(9))
    expected = own.runner.append(rows)
    own.runner.truncate(4)
    own.runner.interrupt(True)
    with pytest.raises(Interrupted):
        own.runner.append(rows)
    own.runner.interrupt(False)
    assert own.runner.append(rows[4:]) == pytest.approx(expected, abs=1e-4)


def test_hands_are_tracked_on_every_frame_and_the_model_gets_its_rate(own):
    class Tracker:
        seen = 0

        def detect(self, frame):
            self.seen += 1
            return hands_of(frame.index)

    with Session(own, rate=4, tracker=(tracker := Tracker())) as session:
        for index in range(60):
            session.push(marker(index), index / 30)
            session.wait()
        frames = session.status().frames
    assert tracker.seen == 60 and [frame.index for frame in frames] == [0, 8, 15, 23, 30, 38, 45, 53]
    assert [frame.hand_token for frame in frames] == [frame.index % 3 == 2 for frame in frames]


def test_drop_frame_keeps_only_frames_with_a_hand(own):
    with Session(own, drop="frame") as session:
        push(session, 0)
        with pytest.raises(InputError, match="No frame with a hand"):
            session.ask("What is this?").result()
        for index in range(1, 7):
            push(session, index)
        assert [frame.index for frame in session.status().frames] == [2, 5]


def test_a_stale_answer_says_so(own):
    with Session(own, stale_after=0.5) as session:
        push(session, 0)
        until(lambda: session.status().stale)
        answer = session.ask("What is this?", OPTIONS).result()
        assert answer.stale and answer.age > 0.5 and "s old" in answer.notes[-1]


def test_the_caller_may_reuse_its_buffer_and_turn_its_clock_back(own, bundle):
    slow, session = Slow(own), Session(own)
    session.push(marker(9), 50, [])
    assert slow.entered.acquire(timeout=30)
    session.push(buffer := marker(1), 0, hands_of(1))
    buffer[:] = 0
    slow.allowed.release(2)
    assert session.wait(30)
    answer = session.ask("What is this?", OPTIONS).result()
    assert [frame.index for frame in answer.frames] == [1]
    assert answer.option_probs == pytest.approx(
        fresh(load(bundle), answer, Question("What is this?", OPTIONS)), abs=1e-5
    )


@pytest.mark.parametrize(
    "given",
    [
        (np.zeros((4, 4)),),
        (np.zeros((4, 4, 3)),),
        (np.zeros((0, 4, 3), np.uint8),),
        (marker(), np.nan),
        (marker(), 0, [1]),
    ],
)
def test_a_bad_push_is_refused_and_loses_nothing(own, given):
    with Session(own) as session:
        push(session, 0)
        with pytest.raises(InputError):
            session.push(*given)
        assert len(session.ask("What is this?", OPTIONS).result().frames) == 1


def test_a_window_that_cannot_fit_is_refused_at_once(own):
    with pytest.raises(InputError, match="context is 2,048"):
        Session(own, frames=200)


def test_a_failure_in_the_background_reaches_the_caller(own):
    own.runner._run_vision = lambda _: np.full((1, 16, 128), np.nan, np.float32)
    with Session(own) as session, pytest.raises(CheckError, match="vision encoder"):
        push(session, 0)


def test_closing_cancels_and_leaves_no_thread(own):
    slow, session = Slow(own), Session(own)
    push(session, 0, wait=False)
    assert slow.entered.acquire(timeout=30)
    reply = session.ask("Describe it.", max_tokens=1000)
    session.close()
    slow.allowed.release()
    with pytest.raises(CancelledError):
        reply.result(30)
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("deixis-")])
    assert not session.status().frames


@pytest.mark.parametrize("by_timestamp", [False, True])
def test_after_a_restart_no_answer_is_about_the_old_window(own, by_timestamp):
    with Session(own, frames=4, drop="frame") as session:
        push(session, 2)
        assert session.ask("What is this?", OPTIONS).result().frames
        session.push(marker(), 0, []) if by_timestamp else session.restart()
        assert session.status().frames == []
        with pytest.raises(InputError, match="has come since the restart"):
            session.ask("What is this?", OPTIONS).result()
