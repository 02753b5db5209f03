"""HTTP requests to the upstream engine. Every failure is raised as an `UpstreamError`."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from streamsvc.backends.upstream import UpstreamOptions
from streamsvc.backends.upstream.errors import (
    UpstreamError,
    translate_error,
    upstream_failed,
    upstream_unavailable,
)
from streamsvc.protocol.request import Json

T = TypeVar("T")

_CONNECT_SECONDS = 5
_KEEP_ALIVE_SECONDS = 4  # uvicorn and llama.cpp close an idle connection after 5
_DATA_FIELD = b"data:"


class UpstreamClient:
    def __init__(self, options: UpstreamOptions) -> None:
        self.last_streamed_at = 0.0  # when any stream last brought data, by `time.monotonic`
        self._base_url = options.base_url
        self._read_timeout = options.timeout
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if options.api_key:
            headers["authorization"] = f"Bearer {options.api_key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def check_health(self, path: str, read_timeout: float) -> None:
        async with self._request(path, None, read_timeout) as response:
            await response.read()

    async def fetch(self, path: str, response_type: type[T], body: Json | None = None) -> T:
        """GET the path, or POST the body if there is one, and decode the JSON response."""
        async with self._request(path, body, self._read_timeout) as response:
            return msgspec.json.decode(await response.read(), type=response_type)

    async def stream_events(self, path: str, body: Json) -> AsyncGenerator[list[bytes], None]:
        """Yield the data of server-sent events, as many at a time as have arrived.

        Closing this generator early closes the connection.
        """
        async with self._request(path, body, self._read_timeout) as response:
            partial_line = bytearray()
            async for data in response.content.iter_any():
                self.last_streamed_at = time.monotonic()
                complete, newline, rest = data.rpartition(b"\n")
                if newline:
                    lines = (bytes(partial_line) + complete).split(b"\n")
                    partial_line.clear()
                    yield [line[len(_DATA_FIELD) :].strip() for line in lines if line.startswith(_DATA_FIELD)]
                partial_line += rest

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, read_timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._base_url + path,
                data=None if body is None else msgspec.json.encode(body),
                timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=read_timeout),
                allow_redirects=False,  # requests and the API key go only to the operator's address
            ) as response:
                if response.status != 200:
                    raise translate_error(await _read_error_body(response), response.status)
                yield response
        except aiohttp.SocketTimeoutError:
            advice = "; see --upstream-timeout" if read_timeout == self._read_timeout else ""
            problem = f"the upstream engine was silent for {read_timeout:g} s{advice}"
            raise UpstreamError(problem, code="upstream_timeout", status=504) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            # Clients see the message, so the engine's address is only in the cause.
            raise upstream_unavailable("can't be reached") from error
        except aiohttp.ClientError as error:
            raise upstream_unavailable("dropped the connection") from error
        except msgspec.DecodeError as error:
            raise upstream_failed(f"gave an unexpected answer to {path}: {error}") from None


async def _read_error_body(response: aiohttp.ClientResponse) -> Any:
    try:
        return msgspec.json.decode(await response.read())
    except msgspec.DecodeError:  # it may be a proxy's HTML page
        return response.reason
