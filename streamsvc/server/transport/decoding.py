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
from streamsvc.protocol.text import check_delimiter_count, count_delimiters, decode_json
from streamsvc.server.transport.msgpack_entries import count_entries
from streamsvc.waiting import finish_despite_cancellation

T = TypeVar("T")

_FEW_VALUES = 2**15  # these take a few milliseconds
_VALUE_BYTES = 64  # about what Python needs for one

_thread = ThreadPoolExecutor(1, thread_name_prefix="decoder")


class Decoded(NamedTuple):
    value: Any
    size: int  # an estimate of its memory, in bytes


async def from_json(data: str | bytes) -> Decoded:
    count = count_delimiters(data)
    check_delimiter_count(count)
    if count <= _FEW_VALUES:
        value = decode_json(data)
    else:
        value = await _in_thread(lambda: decode_json(data, share_gil=True))
    return Decoded(value, len(data) + count * _VALUE_BYTES)


async def from_msgpack(data: bytes) -> Decoded:
    count = count_entries(data, stop_after=_FEW_VALUES)
    if count <= _FEW_VALUES:
        value = _decode_msgpack(data)
    else:
        limit = limits.MAX_JSON_DELIMITERS
        if count <= limit:
            count = await _in_thread(lambda: count_entries(data, stop_after=limit))
        if count > limit:
            problem = f"the request has more than {limit:,} entries in its arrays and maps"
            raise RequestError(problem, code="request_too_large", status=413)
        value = await _in_thread(lambda: _decode_msgpack(data))
    return Decoded(value, len(data) + count * _VALUE_BYTES)


def _decode_msgpack(data: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(data)
    except (ValueError, RecursionError) as error:
        raise invalid_frame(f"invalid MessagePack: {error}") from None


async def _in_thread(work: Callable[[], T]) -> T:
    return await finish_despite_cancellation(asyncio.get_running_loop().run_in_executor(_thread, work))


def invalid_frame(problem: str) -> RequestError:
    return RequestError(problem, code="invalid_frame")
