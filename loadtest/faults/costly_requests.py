"""Requests that cost far more than usual, each with the endings that it may have. The soak run sends them.

Most get a nonce, so that no cache can spare the server their work.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import msgspec

from loadtest.transcript import error_code
from streamsvc.protocol.frames import MSGPACK
from streamsvc.protocol.request import Json

ANSWERED = "answered"
_CHAT = "/v1/chat/completions"
_WEBSOCKET = "/v1/stream"
_MESSAGES = [{"role": "user", "content": "Hi"}]
_INTEGER = {"type": "integer"}


def chain_of_definitions(length: int, key: str = "next") -> Json:
    """Each definition has a property that refers to the next. llguidance follows them by recursion."""
    definitions: Json = {
        f"d{index}": {"type": "object", "properties": {key: {"$ref": f"#/$defs/d{index + 1}"}}}
        for index in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": _INTEGER}}


def optional_properties(count: int, prefix: str = "p") -> Json:
    properties = {f"{prefix}{index}": _INTEGER for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def empty_maps_frame(count: int) -> bytes:
    """In MessagePack, each empty map takes one byte."""
    array = b"\xdd" + count.to_bytes(4) + b"\x80" * count
    frame = {"type": "generate", "id": "a", "messages": _MESSAGES, "metadata": msgspec.Raw(array)}
    return msgspec.msgpack.encode(frame)


def _chat(**fields: object) -> bytes:
    return msgspec.json.encode({"messages": _MESSAGES, "max_tokens": 8, **fields})


def _with_schema(schema: Json) -> bytes:
    return _chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


class CostlyRequest(NamedTuple):
    path: str
    body: Callable[[str], bytes]  # takes a nonce
    endings: tuple[str, ...]  # `ANSWERED`, or an error's code


COSTLY_REQUESTS = {
    "1,000 chained definitions": CostlyRequest(
        _CHAT, lambda nonce: _with_schema(chain_of_definitions(1000, nonce)), (ANSWERED, "unsupported_schema")
    ),
    "a schema that is only itself": CostlyRequest(
        _CHAT, lambda nonce: _with_schema({"$ref": "#"}), ("unsupported_schema",)
    ),
    "2,000 optional properties": CostlyRequest(
        _CHAT, lambda nonce: _with_schema(optional_properties(2000, nonce)), (ANSWERED,)
    ),
    "10,000 optional properties": CostlyRequest(
        _CHAT, lambda nonce: _with_schema(optional_properties(10_000, nonce)), ("unsupported_schema",)
    ),
    "3 MB to tokenize": CostlyRequest(
        "/tokenize",
        lambda nonce: _chat(messages=[{"role": "user", "content": nonce + " one more word" * 215_000}]),
        (ANSWERED,),
    ),
    "15 MB of prompt": CostlyRequest(
        _CHAT,
        lambda nonce: _chat(messages=[{"role": "user", "content": nonce + " word" * 3_000_000}]),
        ("context_length_exceeded",),
    ),
    "900,000 biases": CostlyRequest(
        _CHAT, lambda nonce: _chat(logit_bias=dict.fromkeys(range(900_000), 1)), ("request_too_large",)
    ),
    "49,000 biases": CostlyRequest(
        _CHAT, lambda nonce: _chat(logit_bias=dict.fromkeys(range(49_000), 0.5)), (ANSWERED,)
    ),
    "16 million empty maps": CostlyRequest(
        _WEBSOCKET, lambda nonce: empty_maps_frame(16_000_000), ("request_too_large",)
    ),
}


async def start_sandbox(address: str) -> None:
    """A server starts its process for grammars when it gets its first."""
    await send(address, _CHAT, _with_schema(_INTEGER))


async def send(address: str, path: str, body: bytes) -> str:
    """How the request ended."""
    try:
        async with aiohttp.ClientSession(f"http://{address}") as session:
            if path == _WEBSOCKET:
                async with session.ws_connect(path, protocols=[MSGPACK]) as websocket:
                    await websocket.send_bytes(body)
                    frame = msgspec.msgpack.decode(await websocket.receive_bytes())
                    return str(frame.get("code", ANSWERED))
            async with session.post(path, data=io.BytesIO(body)) as response:
                answer = await response.read()
                return ANSWERED if response.ok else str(error_code(msgspec.json.decode(answer)))
    except (aiohttp.ClientError, aiohttp.WSMessageTypeError) as error:
        return f"connection: {error!r}"
