"""Decodes a body or a frame, without holding up the event loop.

The cost of decoding depends on the number of values far more than on the number of bytes. So values are
counted first. Too many are refused, and many are decoded in a thread.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.text import decode_json
from streamsvc.server.transport.msgpack_entries import count_entries
from streamsvc.waiting import finish_despite_cancellation

T = TypeVar("T")

# Up to both of these, decoding takes a few milliseconds.
_FEW_VALUES = 2**15
_FEW_BYTES = 2**20

_MSGPACK_UNIT = "entries in its arrays and maps"
_VALUE_BYTES = 64  # about what Python needs for one

_thread = ThreadPoolExecutor(1, thread_name_prefix="decoder")


class Decoded(NamedTuple):
    value: Any
    size: int  # an estimate of its memory, in bytes


async def from_json(data: str | bytes) -> Decoded:
    if len(data) <= _FEW_BYTES and (count := _count_delimiters(data)) <= _FEW_VALUES:
        return Decoded(decode_json(data), len(data) + count * _VALUE_BYTES)
    return await _in_thread(lambda: _from_large_json(data))


def _from_large_json(data: str | bytes) -> Decoded:
    count = _count_delimiters(data)
    _check_count(count, limits.MAX_JSON_DELIMITERS, "commas and opening brackets")
    if count > limits.MAX_KEYS:  # otherwise, it can't have that many keys
        _check_count(_count_characters(data, ":"), limits.MAX_KEYS, "keys, counted by their colons")
    value = decode_json(data, share_gil=count > _FEW_VALUES)
    return Decoded(value, len(data) + count * _VALUE_BYTES)


def size_once_decoded(json_data: bytes) -> int:
    return len(json_data) + _count_delimiters(json_data) * _VALUE_BYTES


def _count_delimiters(data: str | bytes) -> int:
    """Commas and opening brackets, even inside strings. The JSON has at most one more value than that."""
    return _count_characters(data, ",[{")


def _count_characters(data: str | bytes, characters: str) -> int:
    wanted: Any = characters if isinstance(data, str) else characters.encode()
    return sum(data.count(character) for character in wanted)


async def from_msgpack(data: bytes) -> Decoded:
    count, _ = count_entries(data, stop_after=_FEW_VALUES)
    if count <= _FEW_VALUES:
        return Decoded(_decode_msgpack(data), len(data) + count * _VALUE_BYTES)
    _check_count(count, limits.MAX_JSON_DELIMITERS, _MSGPACK_UNIT)  # one header may tell
    return await _in_thread(lambda: _from_large_msgpack(data))


def _from_large_msgpack(data: bytes) -> Decoded:
    count, keys = count_entries(data, stop_after=limits.MAX_JSON_DELIMITERS)
    _check_count(count, limits.MAX_JSON_DELIMITERS, _MSGPACK_UNIT)
    _check_count(keys, limits.MAX_KEYS, "keys")
    return Decoded(_decode_msgpack(data), len(data) + count * _VALUE_BYTES)


def _check_count(count: int, limit: int, unit: str) -> None:
    if count > limit:
        problem = f"the request has more than {limit:,} {unit}"
        raise RequestError(problem, code="request_too_large", status=413)


def _decode_msgpack(data: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(data)
    except (ValueError, RecursionError) as error:
        raise invalid_frame(f"invalid MessagePack: {error}") from None


async def _in_thread(work: Callable[[], T]) -> T:
    return await finish_despite_cancellation(asyncio.get_running_loop().run_in_executor(_thread, work))


def invalid_frame(problem: str) -> RequestError:
    return RequestError(problem, code="invalid_frame")
