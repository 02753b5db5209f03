"""A real server on loopback, over a scripted backend."""

import asyncio
import http.client
import json
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import httpx

from streamsvc.backends.interface import Output
from streamsvc.pipeline.core import Pipeline
from streamsvc.server.app import App
from streamsvc.server.transport.port import listen
from tests.families import Family
from tests.scripted import ScriptedBackend

HELLO = [{"role": "user", "content": "Hello"}]


def scripted_pipeline(marked, family="tiny-qwen3", defaults=None, **options):
    family = Family(family)
    return Pipeline(
        "tiny", family.inner_codec, ScriptedBackend(family.ids(marked), **options), defaults or {}
    )


@asynccontextmanager
async def serving(marked="Hello⟦<|im_end|>⟧", *, app=None, **options):
    app = app or App()
    app.state.pipeline = scripted_pipeline(marked, **options)
    with closing(app.state.pipeline) as pipeline:
        async with listen(app, "127.0.0.1", 0) as port:
            url = f"ws://127.0.0.1:{port}/v1/stream"
            yield SimpleNamespace(port=port, url=url, app=app, backend=pipeline.backend)


def fetch(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")
    finally:
        connection.close()


async def request(server, *args, **options):
    return await asyncio.to_thread(fetch, server.port, *args, **options)


@asynccontextmanager
async def event_stream(server, method, path, body=None, headers=None):
    """A response, with `events`: its comments and events as they come, each a dict of its lines."""

    async def events():
        event = {}
        async for line in response.aiter_lines():
            if line:
                name, _, value = line.partition(": ")
                event[name] = json.loads(value) if value.startswith("{") else value
            else:
                yield event
                event = {}

    async with (
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.port}", trust_env=False, timeout=30) as client,
        client.stream(method, path, json=body, headers=headers) as response,
    ):
        response.events = events()
        yield response


async def all_events(server, *args, **options):
    async with event_stream(server, *args, **options) as response:
        return [event async for event in response.events]


def say(server, marked):
    """Add to the output of the one job that is running."""
    (receive,) = server.backend.running.values()
    receive(Output(Family("tiny-qwen3").ids(marked)))


def generate(id="a", **fields):
    return json.dumps({"type": "generate", "id": id, "messages": HELLO} | fields)


async def until_end(socket, decode=json.loads, ends=1):
    frames = []
    while sum(frame["type"] in ("done", "error") for frame in frames) < ends:
        frames.append(decode(await socket.recv()))
    return frames


async def eventually(condition):
    while not condition():  # noqa: ASYNC110 (the test's own time limit ends this)
        await asyncio.sleep(0.005)
