"""A real server on a loopback port of its own."""

import base64
import http.client
import io
import json
import shutil
import socket
import time
from contextlib import ExitStack, closing

import openai
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from deixis.errors import InputError
from deixis.runtime import model as runtime_model
from deixis.runtime.backends.onnx.cpu_runner import OnnxRunner
from deixis.runtime.model import load
from deixis.runtime.server import limits
from deixis.runtime.server.app import create_app, listen
from support.clips import joints, line, marker, write_lines, write_video
from support.live import OPTIONS, until
from support.server import TOKEN, serving

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def served(bundle):
    return load(bundle)


@pytest.fixture(scope="module")
def address(served):
    with serving(served, frames=4, rate=1000) as found:
        yield found


@pytest.fixture
def client(address):
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0) as made:
        yield made


def request(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return (response := connection.getresponse()).status, response.read().decode()


def png(picture):
    Image.fromarray(picture).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def asking(*media, kind="image_url", text="What is this?"):
    urls = [
        m if isinstance(m, str) else f"data:any/thing;base64,{base64.b64encode(m).decode()}" for m in media
    ]
    parts = [{"type": kind, kind: {"url": url}} for url in urls]
    return {
        "model": "bundle",
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
    }


def receive(live, kind):
    while (message := json.loads(live.recv(30)))["type"] not in (kind, "error"):
        pass
    return message


def test_the_openai_client(client, model, clip, tmp_path):
    Image.fromarray(marker(3)).save(photo := tmp_path / "photo.png")
    expected = model.ask(photo, "What is this?", max_tokens=9).answer
    whole = client.chat.completions.create(**asking(photo.read_bytes()), max_tokens=9)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert whole.usage.completion_tokens == 9 and [each.id for each in client.models.list()] == ["bundle"]
    chunks = list(client.chat.completions.create(**asking(photo.read_bytes()), max_tokens=9, stream=True))
    assert len(chunks) > 5 and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    own = {"options": OPTIONS, "frames": 3, "keypoints": [json.loads(line(0))]}
    video = client.chat.completions.create(
        **asking(clip.read_bytes(), kind="video_url"), extra_body=own
    ).deixis
    direct = model.ask(
        clip, "What is this?", OPTIONS, frames=3, keypoints=write_lines(tmp_path / "k", line(0))
    )
    assert video["option_probs"] == direct.option_probs and video["frames"][0]["hand_token"]


def test_it_opens_nothing_that_a_request_names(client, clip):
    with socket.create_server(("127.0.0.1", 0)) as tripwire:
        tripwire.setblocking(False)
        url = f"http://127.0.0.1:{tripwire.getsockname()[1]}/clip.mp4"
        for named in (url, str(clip), f"file://{clip}"):
            with pytest.raises(openai.BadRequestError, match="fetches no URL"):
                client.chat.completions.create(**asking(named, kind="video_url"))
        playlists = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{each}\n#EXT-X-ENDLIST" for each in (url, clip)
        ]
        for text in (*playlists, f"ffconcat version 1.0\nfile {clip}"):
            with pytest.raises(openai.BadRequestError, match="The video is .* not a video"):
                client.chat.completions.create(**asking(text.encode(), kind="video_url"), stream=True)
        with pytest.raises(BlockingIOError):
            tripwire.accept()


def test_limits_and_bad_requests(address, clip, monkeypatch):
    photo = png(marker())
    monkeypatch.setattr(limits, "VIDEO_FRAMES", 10)
    for body, message in [
        (asking(), "Send one video"),
        (asking(*[photo] * 65), "1 to 64 images"),
        (asking(b"no picture"), "Can't read the picture"),
        (asking("data:image/png;base64,x"), "valid base64"),
        (asking(photo, text=" "), "empty"),
        (asking(photo) | {"n": 2}, "n: "),
        (asking(clip.read_bytes(), kind="video_url"), "over 10 frames"),
    ]:
        status, text = request(address, CHAT, json.dumps(body))
        assert status == 400 and message in json.loads(text)["error"]["message"]
    assert request(address, CHAT, "{")[0] == 400
    assert request(address, CHAT, "", **{"Content-Length": str(limits.BODY_BYTES + 1)})[0] == 413
    with monkeypatch.context() as patch:  # A chunked body states no length.
        patch.setattr(limits, "BODY_BYTES", 100)
        assert [request(address, CHAT, iter([b" " * size]))[0] for size in (100, 101)] == [400, 413]
    monkeypatch.setattr(limits, "PIXELS", 100)
    for body in (asking(photo), asking(clip.read_bytes(), kind="video_url")):
        assert "megapixels" in request(address, CHAT, json.dumps(body))[1]


def test_host_and_origin(address):
    assert request(address, "/health") == (200, '{"status":"ok"}')
    for host, status in (("localhost:1", 200), ("jetson.test", 403), ("other.test", 403), ("192.0.2.1", 403)):
        assert request(address, "/", Host=host)[0] == status
    for origin, status in ((f"http://{address}", 200), ("http://127.0.0.1:1", 403), ("null", 403)):
        assert request(address, "/metrics", Origin=origin)[0] == status
    with pytest.raises(InvalidStatus):
        connect(f"ws://{address}/v1/live", origin="http://other.test")


def test_the_token(served, deixis, bundle):
    assert "needs a token" in deixis("serve", bundle, "--host", "0.0.0.0")[2]
    with pytest.raises(InputError, match="16 or more"):
        listen("127.0.0.1", 0, "")
    with serving(served, TOKEN) as address:
        assert [request(address, "/", Host=host)[0] for host in ("jetson.test", "other.test")] == [200, 403]
        given = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {TOKEN}"}]
        assert [request(address, "/v1/models", **headers)[0] for headers in given] == [401, 401, 200]
        for near in ("", TOKEN[:-1], TOKEN + "0", TOKEN.upper()):
            assert request(address, "/v1/models", Authorization=f"Bearer {near}")[0] == 401
        assert request(address, CHAT, "{}")[0] == request(address, "/metrics")[0] == 401
        with pytest.raises(InvalidStatus):
            connect(f"ws://{address}/v1/live")
        with connect(f"ws://{address}/v1/live", subprotocols=["deixis", f"bearer.{TOKEN}"]) as live:
            assert live.subprotocol == "deixis" and receive(live, "ready")["tau"] == 0.5


def test_each_client_has_its_own_frames_and_there_is_a_limit(address):
    def ask(live):
        live.send(json.dumps({"type": "ask", "question": "What is this?", "options": OPTIONS}))
        return receive(live, "answer")

    with ExitStack() as stack:
        one, two, three, _, fifth = (
            stack.enter_context(connect(f"ws://{address}/v1/live")) for _ in range(5)
        )
        with pytest.raises(ConnectionClosed, match="4 sessions"):
            fifth.recv(30)
        one.send(json.dumps({"type": "frame", "hands": [{"confidence": 0.8, "joints": joints().tolist()}]}))
        one.send(png(marker(1)))
        alone = ask(one)
        assert alone["frames"][0]["hand_token"] and "No frame" in ask(two)["message"]
        for live, number in ((two, 200), (three, 1)):
            live.send(png(marker(number)))
            assert ask(live)["option_probs"] != pytest.approx(alone["option_probs"], abs=1e-4)
        assert ask(one)["earlier_turns"] == 1
        one.send(json.dumps({"type": "forget"}))
        assert ask(one)["option_probs"] == pytest.approx(alone["option_probs"], abs=1e-5)
        for bad in ("{", '{"type": "frame", "hands": [{"confidence": NaN}]}', b"no picture"):
            one.send(bad)
            assert receive(one, "error")["type"] == "error"
    until(lambda: 'deixis_open{kind="live"} 0.0' in request(address, "/metrics")[1])


@pytest.mark.parametrize("kind", ["whole", "streamed", "live"])
def test_a_client_that_vanishes_in_mid_answer(address, served, monkeypatch, kind):
    steps, step = [], OnnxRunner._step
    monkeypatch.setattr(OnnxRunner, "_step", lambda *args: steps.append(time.sleep(0.02)) or step(*args))
    if kind == "live":
        with connect(f"ws://{address}/v1/live") as live:
            live.send(png(marker()))
            live.send(json.dumps({"type": "ask", "question": "Describe it.", "max_tokens": 1000}))
            receive(live, "text")
            live.socket.shutdown(socket.SHUT_RDWR)
    else:
        connection = http.client.HTTPConnection(address)
        body = asking(png(marker())) | {"max_tokens": 1000, "stream": kind == "streamed"}
        connection.request("POST", CHAT, json.dumps(body))
        until(lambda: len(steps) > 3)
        connection.close()
    assert served.worker.wait(30) and len(steps) < 500
    until(
        lambda: all(
            row.endswith(" 0.0")
            for row in request(address, "/metrics")[1].splitlines()
            if row.startswith("deixis_open")
        )
    )


def test_another_host_name_or_a_proxy_needs_a_token(deixis, served, address):
    status, _, err = deixis("serve", "no bundle needed", "--allow-host", "jetson.test")
    assert status == 2 and "'jetson.test', so it needs a token" in err
    with pytest.raises(InputError, match="needs a token"):
        create_app(served, names=["jetson.test"])
    assert request(address, "/v1/models", **{"X-Forwarded-For": "192.0.2.1"})[0] == 403


def test_uploads_that_stall_keep_nobody_out_and_are_ended(address, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 2)
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(closing(http.client.HTTPConnection(address, timeout=30))) for _ in range(12)
        ]
        for connection in stalled:
            connection.request("POST", CHAT, b"{", {"Content-Length": "1000"})
        assert request(address, CHAT, json.dumps(asking(png(marker())) | {"max_tokens": 1}))[0] == 200
        assert {connection.getresponse().status for connection in stalled} == {408}


def test_what_clients_send_for_nothing_is_nothing(address):
    body = asking(png(marker())) | {"max_tokens": 1, "tools": [], "stop": [], "stream": None, "options": None}
    assert request(address, CHAT, json.dumps(body))[0] == 200
    status, text = request(address, CHAT, json.dumps(body | {"stop": ["."]}))
    assert status == 400 and "stop" in text


def test_a_bundle_that_is_written_over_gives_no_more_answers(bundles, copy):
    folder, body = copy(bundles("fp32")), json.dumps(asking(png(marker())) | {"options": OPTIONS})
    with serving(load(folder)) as address:
        before = json.loads(request(address, CHAT, body)[1])["deixis"]["option_probs"]
        shutil.copytree(bundles("fp32"), folder, dirs_exist_ok=True)
        assert json.loads(request(address, CHAT, body)[1])["deixis"]["option_probs"] == before
        shutil.copytree(bundles("int8"), folder, dirs_exist_ok=True)
        assert [request(address, *each)[0] for each in ((CHAT, body), ("/health",))] == [503, 503]


def test_chat_reads_the_earlier_messages_and_names_what_it_leaves_out(address, served, tmp_path):
    (tmp_path / "photo.png").write_bytes(png(marker()))
    (first,), system = asking(png(marker()))["messages"], {"role": "system", "content": "Be brief."}
    later = [{"role": "assistant", "content": "A mug."}, {"role": "user", "content": "What colour is it?"}]
    body = json.dumps({"messages": [system, first, *later], "options": OPTIONS})
    answer = json.loads(request(address, CHAT, body)[1])["deixis"]
    expected = served.ask(
        tmp_path / "photo.png", "What colour is it?", OPTIONS, history=[("What is this?", "A mug.")]
    )
    assert answer["option_probs"] == pytest.approx(expected.option_probs, abs=1e-5)
    assert answer["earlier_turns"] == 1 and "the messages of: system" in answer["notes"][-1]


def test_a_conversion_keeps_to_the_limits_and_the_token(served, address, clip, monkeypatch):
    with serving(served, TOKEN) as guarded:
        assert request(guarded, "/v1/convert", clip.read_bytes())[0] == 401
    status, text = request(address, "/v1/convert", b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.ts\n")
    assert status == 400 and "/tmp" not in text
    for name, value, refusal in (("VIDEO_FRAMES", 5, 400), ("PIXELS", 100, 400), ("BODY_BYTES", 100, 413)):
        with monkeypatch.context() as patch:
            patch.setattr(limits, name, value)
            assert request(address, "/v1/convert", clip.read_bytes())[0] == refusal


def test_a_follow_up_knows_its_upload_by_the_contents(client, tmp_path, monkeypatch):
    reads, sample = [], runtime_model.sample_clip
    monkeypatch.setattr(runtime_model, "sample_clip", lambda *args: reads.append(1) or sample(*args))
    for first, expected in ((11, 1), (11, 1), (77, 2)):
        video = write_video(tmp_path / "clip.mp4", [marker(first), marker(first + 1)]).read_bytes()
        url = {"url": "data:video/mp4;base64," + base64.b64encode(video).decode()}
        parts = [{"type": "video_url", "video_url": url}, {"type": "text", "text": "What?"}]
        turns = ("user", parts), ("assistant", "A mug."), ("user", "Why?")
        messages = [{"role": role, "content": content} for role, content in turns]
        client.chat.completions.create(model="bundle", messages=messages, max_tokens=1)
        assert len(reads) == expected
