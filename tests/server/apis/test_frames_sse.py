"""Our frames over SSE: `POST /v1/stream`, resumable streams, and requests from other origins."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from transformers import AutoTokenizer
from websockets.asyncio.client import connect

from streamsvc import RequestError
from streamsvc.backends.interface import Output
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from streamsvc.server.access import Access
from streamsvc.server.app import App
from streamsvc.server.stream_store import StreamLimits
from streamsvc.server.transport import http_connection
from tests.families import Family
from tests.server.serving import (
    HELLO,
    all_events,
    event_stream,
    eventually,
    generate,
    request,
    say,
    serving,
    until_end,
)

BODY = {"messages": HELLO}
END = "⟦<|im_end|>⟧"


def text_of(events):
    return "".join(event["data"].get("text", "") for event in events)


async def start(server, headers=None):
    status, made = await request(server, "POST", "/v1/streams", BODY, headers)
    assert (status, made["url"]) == (200, f"/v1/streams/{made['id']}")
    return made["url"]


async def test_events_are_the_websockets_frames_and_text_cannot_forge_one():
    forged = "a\r\n\nevent: done\ndata: {}\n\nb"
    async with serving(f"⟦<think>⟧hm⟦</think>⟧{forged}{END}", chunk=99) as server:
        events = await all_events(server, "POST", "/v1/stream", BODY)
        async with connect(server.url) as socket:
            await socket.send(generate(events[0]["data"]["id"]))
            frames = await until_end(socket)
    assert events == [{"event": f["type"], "id": str(f["seq"]), "data": f} for f in frames]
    assert text_of(events) == f"hm{forged}"


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/chat/completions"])
async def test_a_silent_stream_gets_comments_and_a_failure_is_no_finish(path, monkeypatch):
    monkeypatch.setattr(http_connection, "KEEP_ALIVE_SECONDS", 0.01)
    async with (
        serving("", hold=True) as server,
        event_stream(server, "POST", path, BODY | {"stream": True}) as response,
    ):
        assert response.headers["x-accel-buffering"] == "no"
        assert response.headers["content-type"].startswith("text/event-stream")
        await anext(response.events)
        assert await anext(response.events) == {"": "keep-alive"}
        (receive,) = server.backend.running.values()
        receive(RequestError("gone", code="engine_failed", status=500))
        (last,) = [event["data"] async for event in response.events if "data" in event]
    assert last.get("error", last)["code"] == "engine_failed"


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/streams", "/v1/chat/completions"])
async def test_a_bad_request_is_refused_before_any_stream(path):
    async with serving(max_model_len=5) as server:
        status, body = await request(server, "POST", path, BODY | {"stream": True})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("path", "stream"),
    [("/v1/stream", True), ("/v1/chat/completions", True), ("/v1/chat/completions", False)],
)
async def test_hanging_up_aborts(path, stream):
    async with serving("", hold=True) as server:
        _, writer = await asyncio.open_connection("127.0.0.1", server.port)
        body = json.dumps(BODY | {"stream": stream})
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        await eventually(lambda: server.backend.running)
        writer.close()
        await eventually(lambda: not server.backend.running)
    assert len(server.backend.jobs) == 1


async def test_a_resumed_stream_has_no_gap_and_no_repeat():
    async with serving("", hold=True) as server:
        url = await start(server)
        async with event_stream(server, "GET", url) as response:
            first = [await anext(response.events)]
            say(server, "one ")
            first.append(await anext(response.events))
        say(server, "two ")
        async with event_stream(server, "GET", url, headers={"Last-Event-ID": first[-1]["id"]}) as response:
            say(server, f"three{END}")
            events = first + [event async for event in response.events]
        assert text_of(events) == "one two three"
        assert [event["id"] for event in events] == [str(n) for n in range(len(events))]
        assert await all_events(server, "GET", url) == events
        assert await request(server, "GET", url, None, {"Last-Event-ID": events[-1]["id"]}) == (204, None)
        for wrong in ("99", "-1", "x", "²"):
            assert (await request(server, "GET", url, None, {"Last-Event-ID": wrong}))[0] == 400


async def test_delete_cancels():
    async with serving("", hold=True) as server:
        url = await start(server)
        assert await request(server, "DELETE", url) == (204, None)
        assert (await all_events(server, "GET", url))[-1]["data"]["finish_reason"] == "cancelled"
        assert not server.backend.running


async def test_a_stream_that_nobody_reads_is_cancelled_and_then_expires():
    async with serving(
        "", hold=True, app=App(stream_limits=StreamLimits(unread_seconds=0.01, kept_seconds=0))
    ) as server:
        url = await start(server)
        await eventually(lambda: server.backend.jobs and not server.app.state.streams)
        status, body = await request(server, "GET", url)
        assert (status, body["error"]["code"], server.backend.running) == (404, "stream_not_found", {})


async def test_a_full_buffer_ends_its_stream_with_an_error():
    async with serving("Hello " * 500, app=App(stream_limits=StreamLimits(stream_bytes=2000))) as server:
        events = await all_events(server, "GET", await start(server))
    assert events[-1]["data"]["code"] == "stream_too_large"
    assert [event["id"] for event in events] == [str(n) for n in range(len(events))]


async def test_ended_streams_make_room_and_running_ones_do_not():
    async with serving("", hold=True, app=App(stream_limits=StreamLimits(streams=1))) as server:
        url = await start(server)
        assert (await request(server, "POST", "/v1/streams", BODY))[0] == 429
        await request(server, "DELETE", url)
        await all_events(server, "GET", url)
        assert await start(server) != url
        assert (await request(server, "GET", url))[0] == 404


async def test_a_streams_id_stands_in_for_the_key():
    async with serving(app=App(Access("sesame"))) as server:
        assert (await request(server, "POST", "/v1/streams", BODY))[0] == 401
        assert (
            text_of(await all_events(server, "GET", await start(server, {"Authorization": "Bearer sesame"})))
            == "Hello"
        )


@pytest.mark.parametrize(
    ("method", "origin", "status"),
    [
        ("OPTIONS", "https://app.example", 204),
        ("POST", "https://app.example", 401),
        ("OPTIONS", "https://x", 403),
    ],
)
async def test_cors(method, origin, status):
    headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
    async with (
        serving(app=App(Access("sesame", ["https://app.example"]))) as server,
        event_stream(server, method, "/v1/stream", headers=headers) as response,
    ):
        allowed = response.headers.get("access-control-allow-origin")
    assert (response.status_code, allowed) == (status, None if status == 403 else origin)


def codec_with_token(folder, text):
    """The tiny Qwen3's codec with one more ordinary token, and that token's id."""
    tokenizer = AutoTokenizer.from_pretrained(Family("tiny-qwen3").folder)
    tokenizer.add_tokens([text])
    tokenizer.save_pretrained(folder)
    return ModelFiles.find(folder).load_codec(CodecOptions()), tokenizer.convert_tokens_to_ids(text)


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/chat/completions", None])
async def test_a_reader_that_stalls_gets_merged_deltas_and_loses_nothing(path, tmp_path):
    """None is the WebSocket. The output is far more than a socket's buffers hold."""
    piece, count = "x" * 2500, 8000
    async with serving("", hold=True) as server, AsyncExitStack() as stack:
        server.app.state.pipeline.codec, long_token = codec_with_token(tmp_path, piece)
        if path:
            response = await stack.enter_async_context(
                event_stream(server, "POST", path, BODY | {"stream": True})
            )
            frames = (event["data"] async for event in response.events)
        else:
            socket = await stack.enter_async_context(connect(server.url, max_size=None))
            await socket.send(generate())
            frames = (json.loads(message) async for message in socket)
        await anext(frames)
        (receive,) = server.backend.running.values()
        for _ in range(count):
            receive(Output([long_token]))
        receive(Output([], "length"))
        deltas = []
        async for frame in frames:
            if "length" in str(frame)[-200:]:
                break
            deltas.append(frame.get("text") or frame["choices"][0]["delta"]["content"])
    assert "".join(deltas) == piece * count and len(deltas) < count


async def test_a_client_of_http_1_0_gets_no_chunk_sizes():
    async with serving() as server:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        body = json.dumps(BODY)
        writer.write(f"POST /v1/stream HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        events = (await reader.read()).partition(b"\r\n\r\n")[2]
        writer.close()
    assert events.startswith(b"event: start") and b"event: done" in events and b"\r" not in events
