"""Our frames over the WebSocket at `/v1/stream`."""

import asyncio
import json

import msgspec
import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import InvalidStatus

from streamsvc import Client, Done, RequestError, Start, Usage
from streamsvc.backends.interface import Output, Sampling
from streamsvc.server.access import Access
from streamsvc.server.app import App
from tests.server.serving import HELLO, eventually, generate, request, serving, until_end


async def test_frames_on_the_wire_in_json_and_msgpack():
    async with serving("⟦<think>⟧a⟦</think>⟧b⟦<|im_end|>⟧") as server:
        async with connect(server.url, subprotocols=["other"]) as socket:
            await socket.send(generate())
            frames = await until_end(socket, lambda text: json.loads(str.strip(text)))
        async with connect(server.url, subprotocols=["streamsvc.v1.msgpack"]) as socket:
            await socket.send(msgspec.msgpack.encode(json.loads(generate())))
            assert await until_end(socket, msgspec.msgpack.decode) == frames
            await socket.send(b"\xc1")
            assert "MessagePack" in msgspec.msgpack.decode(await socket.recv())["message"]
    count = len(server.backend.jobs[0].prompt)
    usage = {"prompt_tokens": count, "completion_tokens": 5, "reasoning_tokens": 1, "cached_tokens": 0}
    assert frames == [
        {"type": "start", "id": "a", "seq": 0, "model": "tiny", "prompt_tokens": count},
        {"type": "reasoning", "id": "a", "seq": 1, "text": "a"},
        {"type": "content", "id": "a", "seq": 2, "text": "b"},
        {"type": "done", "id": "a", "seq": 3, "finish_reason": "stop", "usage": usage},
    ]


async def test_requests_share_a_connection():
    async with serving("Hello " * 30) as server, Client(server.url) as client:
        replies = await asyncio.gather(*(client.chat(HELLO, max_tokens=n) for n in range(1, 21)))
    assert [(r.usage.completion_tokens, r.finish_reason) for r in replies] == [
        (n, "length") for n in range(1, 21)
    ]


@pytest.mark.parametrize(
    ("frame", "id", "cause"),
    [
        ("{nope", None, "invalid JSON"),
        (b"\xff\xfe\xfd", None, "invalid JSON"),
        ("[" * 100_000, None, "nested too deeply"),
        ("[]", None, "must be an object"),
        ('{"type": "generate", "messages": []}', None, "needs an `id`"),
        ('{"type": "generate", "id": 7}', None, "needs an `id`"),
        ('{"type": "dance", "id": "b"}', "b", "`type` must be"),
        ('{"type": "generate", "id": "b"}', "b", "missing required field `messages`"),
        (generate("b", messages=[]), "b", "messages"),
        (generate("b", messages=[{"role": "user", "content": 5}]), "b", "messages[0].content"),
        (generate("b", tools=[{"name": "f"}]), "b", "`function`"),
        (generate("b", max_token=5), "b", "did you mean `max_tokens`"),
        (generate("b", max_tokens=0), "b", "max_tokens"),
        (generate("b", max_tokens=1, max_completion_tokens=2), "b", "disagree"),
        (generate("b", temperature=float("nan")), None, "NaN"),
        (generate("b", top_p=1.5), "b", "top_p"),
        (generate("b", logit_bias={"999999": 1}), "b", "logit_bias"),
        (generate("b", tool_choice="required"), "b", "there are no `tools`"),
        (generate("b", model="gpt-4"), "b", "unknown model 'gpt-4'"),
        (generate("b", chat_template_kwargs=json.loads('{"a":' * 200 + "1" + "}" * 200)), "b", "levels deep"),
        (generate("b", messages=[{"role": "x" * 9999}]), "b", "messages[0].role"),
        (generate("running"), None, "still running"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_frame_gets_an_error_and_all_else_goes_on(frame, id, cause):
    async with serving("", hold=True) as server, connect(server.url) as socket:
        await socket.send(generate("running"))
        assert json.loads(await socket.recv())["type"] == "start"
        await socket.send(frame)
        (error,) = await until_end(socket)
        assert (error["type"], error["id"], error["seq"]) == ("error", id, 0)
        assert cause in error["message"] and len(error["message"]) < 400
        await socket.send(json.dumps({"type": "cancel", "id": "running"}))
        assert (await until_end(socket))[-1]["finish_reason"] == "cancelled"


async def test_unusual_spellings_give_the_same_job():
    clean = {
        "messages": [{"role": "user", "content": "a\ufffd"}],
        "max_tokens": 5,
        "seed": 1,
        "logit_bias": {"3": 1},
    }
    odd = clean | {"messages": [{"role": "user", "content": "a\ud83c"}], "max_tokens": 5.0, "tools": None}
    odd |= {"stream": True, "n": 1, "tool_choice": "auto", "model": "tiny", "stop": "", "top_k": -1}
    async with serving() as server, connect(server.url) as socket:
        for frame in (generate(**clean), "\ufeff" + generate("\ud83c", **odd), generate(**odd).encode()):
            await socket.send(frame)
            assert (await until_end(socket))[-1]["type"] == "done"
    assert server.backend.jobs == server.backend.jobs[:1] * 3


async def test_the_window():
    async with serving(max_model_len=40) as server, Client(server.url) as client:
        await client.chat(HELLO, max_tokens=10**18)
        long = [{"role": "user", "content": "x" * 100}]
        count = (await request(server, "POST", "/tokenize", {"messages": long}))[1]["count"]
        with pytest.raises(RequestError, match=f"{count} tokens.*40") as refusal:
            await client.chat(long)
    (job,) = server.backend.jobs
    assert (len(job.prompt) + job.max_tokens, refusal.value.code) == (40, "context_length_exceeded")


async def test_sampling_defaults_give_way_to_the_request():
    async with serving(defaults={"temperature": 0.6, "top_k": 20}) as server, Client(server.url) as client:
        await client.chat(HELLO, top_p=0.5, seed=-2)
        await client.chat(HELLO, temperature=0, top_k=0, seed=2**64 + 3, ignore_eos=True)
    first, second = server.backend.jobs
    assert first.sampling == Sampling(temperature=0.6, top_k=20, top_p=0.5, seed=2**63 - 2, seeded=True)
    assert (second.sampling, second.stop_ids) == (Sampling(seed=3, seeded=True), set())


async def test_cancel_ends_a_request_once_with_its_held_text():
    async with serving("a\n", hold=True) as server, Client(server.url) as client:
        frames = []
        async for frame in client.stream(HELLO):
            frames.append(frame)
            if frame.type == "content" and frame.text == "a":
                await client.cancel(frame.id)
                await client.cancel(frame.id)
        await eventually(lambda: not server.backend.running)
    assert [frame.text for frame in frames[1:-1]] == ["a", "\n"]
    assert (frames[-1].finish_reason, frames[-1].usage.completion_tokens) == ("cancelled", 2)


async def test_cancel_before_the_prompt_is_encoded():
    async with serving(hold=True, marked="") as server, connect(server.url) as socket:
        await socket.send(generate(messages=[{"role": "user", "content": "Hello " * 1500}]))
        await socket.send(json.dumps({"type": "cancel", "id": "a"}))
        assert [frame["type"] for frame in await until_end(socket)] == ["start", "done"]
        await eventually(lambda: not server.backend.running)


@pytest.mark.parametrize("how", ["close", "vanish", "break", "stop string"])
async def test_a_job_is_aborted_when_nobody_wants_it(how):
    async with serving("a b", hold=True) as server:
        if how in ("close", "vanish"):
            socket = await connect(server.url)
            await socket.send(generate())
            await eventually(lambda: server.backend.running)
            await socket.close() if how == "close" else socket.transport.abort()
            await eventually(lambda: not server.backend.running)
        else:
            async with Client(server.url) as client:
                async for frame in client.stream(HELLO, stop="b" if how == "stop string" else None):
                    if how == "break" and frame.type == "content":
                        break
                await eventually(lambda: not server.backend.running)
    assert len(server.backend.jobs) == 1


async def test_a_reader_that_falls_behind_gets_merged_deltas_and_loses_nothing():
    async with serving("", hold=True) as server:
        generation = await server.app.state.pipeline.accept({"messages": HELLO})
        frames = generation.batches()
        assert isinstance(*await anext(frames), Start)
        (receive,) = server.backend.running.values()
        for id in range(64, 90):
            receive(Output([id]))
        receive(Output([], "length", 16))
        content, done = [frame async for batch in frames for frame in batch]
    assert (content.text, done.usage.cached_tokens) == ("abcdefghijklmnopqrstuvwxyz", 16)


async def test_a_backends_failure_is_an_error_and_never_a_finish():
    async with serving("a", hold=True) as server, connect(server.url) as socket:
        await socket.send(generate())
        await socket.recv(), await socket.recv()
        (receive,) = server.backend.running.values()
        receive(RequestError("gone", code="engine_failed"))
        error = {"type": "error", "id": "a", "seq": 2, "code": "engine_failed", "message": "gone"}
        assert await until_end(socket) == [error]


async def test_keys_and_origins():
    async with serving(app=App(Access("sesame", ["https://Good.example/"]))) as server:
        with pytest.raises(ConnectionError, match=r"401.*API key"):
            await Client(server.url, api_key="wrong").__aenter__()
        async with Client(f"http://127.0.0.1:{server.port}/", api_key="sesame") as client:
            assert (await client.chat(HELLO)).content == "Hello"
        assert (await request(server, "GET", "/health"))[0] == 200
        assert (await request(server, "POST", "/tokenize", {"messages": HELLO}))[0] == 401

        key = {"Authorization": "bearer sesame"}
        for origin in ("https://good.example", f"http://127.0.0.1:{server.port}"):
            await (await connect(server.url, origin=origin, additional_headers=key)).close()
        with pytest.raises(InvalidStatus, match="403"):
            await connect(server.url, origin="https://bad.example", additional_headers=key)


async def test_the_client_skips_what_it_does_not_know_and_reports_a_lost_connection():
    done = Done("0", 1, "stop", Usage(1, 1, 0, 0))

    async def newer(socket):
        await socket.recv()
        for frame in ({"type": "novelty", "id": "0", "seq": 0}, msgspec.to_builtins(done) | {"more": 1}):
            await socket.send(msgspec.msgpack.encode(frame))
        await socket.recv()

    async with serve(newer, "127.0.0.1", 0) as server:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with Client(url) as client:
            assert [frame async for frame in client.stream(HELLO)] == [done]
            with pytest.raises(ConnectionError, match="lost"):
                await client.chat(HELLO)
    with pytest.raises(ConnectionError, match="can't connect"):
        await Client(url).__aenter__()


@pytest.mark.parametrize("subprotocols", [None, ["streamsvc.v1.msgpack"]])
async def test_deltas_of_every_length_class_are_framed(subprotocols):
    decode = msgspec.msgpack.decode if subprotocols else json.loads
    async with serving("", hold=True) as server, connect(server.url, subprotocols=subprotocols) as socket:
        await socket.send(generate())
        await socket.recv()
        (receive,) = server.backend.running.values()
        for length in (*range(70, 100), *range(65480, 65510, 3)):
            receive(Output([64] * length))
            assert decode(await socket.recv())["text"] == "a" * length
