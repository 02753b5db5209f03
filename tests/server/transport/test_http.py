"""The HTTP layer: routing, methods, malformed requests and the port."""

import asyncio
import json

import pytest

from streamsvc import LoadError
from streamsvc.protocol.limits import REQUEST_BYTES
from streamsvc.server.app import App
from streamsvc.server.transport.port import listen
from tests.families import Family
from tests.server.serving import HELLO, request, serving

BODY = json.dumps({"messages": HELLO}).encode()


async def test_health():
    async with serving() as server:
        assert await request(server, "GET", "/health?x=1") == (200, {"status": "ok", "model": "tiny"})
        assert await request(server, "HEAD", "/health") == (200, None)
        server.app.state.pipeline = None
        assert (await request(server, "GET", "/health"))[0] == 503


@pytest.mark.parametrize(
    "options",
    [
        {"body": BODY},
        {"body": b"\xef\xbb\xbf" + BODY},
        {"body": [BODY[:9], BODY[9:]]},  # chunked
        {"body": BODY, "headers": {"Expect": "100-continue"}},
        {"body": BODY, "headers": {"Connection": "Upgrade", "Upgrade": "h2c"}},  # as Java's client sends
    ],
)
async def test_tokenize(options):
    ids = Family("tiny-qwen3").reference(HELLO)
    async with serving() as server:
        assert await request(server, "POST", "/tokenize", **options) == (
            200,
            {"count": len(ids), "tokens": ids},
        )


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("GET", "/nowhere", None, 404, "not_found"),
        ("GET", "/tokenize", None, 405, "method_not_allowed"),
        ("GET", "/v1/stream", None, 426, "upgrade_required"),
        ("POST", "/tokenize", b"{", 400, "invalid_json"),
        ("POST", "/tokenize", b"[]", 400, "invalid_request"),
        ("POST", "/tokenize", {"messages": [{"role": "user", "text": "Hi"}]}, 400, "invalid_request"),
        ("POST", "/tokenize", {"messages": HELLO, "model": "other"}, 404, "model_not_found"),
        ("POST", "/tokenize", "huge", 413, "request_too_large"),
    ],
)
async def test_errors_have_openais_shape(method, path, body, status, code):
    async with serving() as server:
        got, reply = await request(server, method, path, b" " * 2 * REQUEST_BYTES if body == "huge" else body)
    assert (got, reply["error"]["code"], set(reply["error"])) == (
        status,
        code,
        {"message", "type", "param", "code"},
    )


async def exchange(server, *pieces):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    for piece in pieces:
        writer.write(piece)
        await asyncio.sleep(0.01)
    writer.write_eof()
    received = await reader.read()
    writer.close()
    return received


async def test_raw_connections():
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    upgrade = b"GET /v1/stream HTTP/1.1\r\nHost: localhost\r\nUpgrade: WebSocket\r\n"
    upgrade += b"Connection: keep-alive, Upgrade\r\n"
    upgrade += b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    async with serving() as server:
        assert (await exchange(server, health * 2 + health[:7], health[7:])).count(b" 200 OK") == 3
        assert b" 200 OK" in await exchange(server, b"GET /health HTTP/1.0\r\n\r\n")
        assert b" 101 Switching" in await exchange(server, health, upgrade[:30], upgrade[30:])
        assert b"malformed HTTP" in await exchange(server, b"\x16\x03\x01 not http\r\n\r\n")


async def test_a_busy_port():
    async with serving() as server:
        with pytest.raises(LoadError, match=f"port {server.port} is already in use.*--port"):
            await listen(App(), "127.0.0.1", server.port).__aenter__()
