"""HTTP to the upstream. Whatever goes wrong comes out as an `UpstreamError`, fit to show to a client."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from streamsvc.backends.upstream import UpstreamOptions
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

T = TypeVar("T")

_CONNECT_SECONDS = 5
_KEEP_IDLE_SECONDS = 4  # uvicorn and llama.cpp hang up after 5


class UpstreamError(RequestError):
    @property
    def transient(self) -> bool:
        return self.status == 503


def failure(what: str) -> UpstreamError:
    return UpstreamError(f"the upstream engine {what}", code="upstream_failed", status=502)


def unavailable(what: str) -> UpstreamError:
    return UpstreamError(f"the upstream engine {what}", code="upstream_unavailable", status=503)


def reported(error: Any, status: int | None = None) -> UpstreamError:
    """An error as an engine words it: a string or an object, at the top or under `error`."""
    error = error.get("error", error) if isinstance(error, dict) else error
    if isinstance(error, dict):
        status, error = status or error.get("code"), error.get("message") or error.get("detail") or error
    said = " ".join(str(error).split())[:300]
    match status:
        case 400 | 413 | 422:
            return UpstreamError(f"the upstream engine refused the request: {said}", code="upstream_refused")
        case 401 | 403:
            return failure(f"denies access ({status}); see --upstream-api-key")
        case 429 | 503:
            return unavailable(f"is busy or not ready: {said}")
    return failure(f"failed ({status}): {said}" if status else f"failed: {said}")


class Link:
    def __init__(self, options: UpstreamOptions) -> None:
        self._root, self._silence = options.root, options.timeout
        self.last_heard = 0.0  # from any stream, by `time.monotonic`
        key = {"authorization": f"Bearer {options.api_key}"} if options.api_key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_IDLE_SECONDS),
            headers={"content-type": "application/json", "accept-encoding": "identity", **key},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def probe(self, path: str, seconds: float) -> None:
        async with self._request(path, None, seconds) as response:
            await response.read()

    async def fetch(self, path: str, shape: type[T], body: Json | None = None) -> T:
        async with self._request(path, body, self._silence) as response:
            return msgspec.json.decode(await response.read(), type=shape)

    async def events(self, path: str, body: Json) -> AsyncGenerator[list[bytes], None]:
        """The data of server-sent events, as many at a time as have come. Closing it early hangs up."""
        async with self._request(path, body, self._silence) as response:
            pending = bytearray()
            async for data in response.content.iter_any():
                self.last_heard = time.monotonic()
                whole, newline, rest = data.rpartition(b"\n")
                if newline:
                    lines, pending = (bytes(pending) + whole).split(b"\n"), bytearray()
                    yield [line[5:].strip() for line in lines if line.startswith(b"data:")]
                pending += rest

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, silence: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._root + path,
                data=None if body is None else msgspec.json.encode(body),
                timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=silence),
                allow_redirects=False,  # the address is the operator's, and so is the key
            ) as response:
                if response.status != 200:
                    raise reported(await _error_of(response), response.status)
                yield response
        except aiohttp.SocketTimeoutError:
            advice = "; see --upstream-timeout" if silence == self._silence else ""
            problem = f"the upstream engine was silent for {silence:g} s{advice}"
            raise UpstreamError(problem, code="upstream_timeout", status=504) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise unavailable("can't be reached") from error  # only the cause names the address
        except aiohttp.ClientError as error:
            raise unavailable("dropped the connection") from error
        except msgspec.DecodeError as error:
            raise failure(f"gave an unexpected answer to {path}: {error}") from None


async def _error_of(response: aiohttp.ClientResponse) -> Any:
    try:
        return msgspec.json.decode(await response.read())
    except msgspec.DecodeError:  # a proxy's page
        return response.reason
