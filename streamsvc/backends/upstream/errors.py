"""The errors of an upstream engine, worded so that they can be shown to a client."""

from typing import Any

from streamsvc.protocol.errors import RequestError


class UpstreamError(RequestError):
    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed if it is sent again."""
        return self.status == 503


def upstream_failed(what_it_did: str) -> UpstreamError:
    return UpstreamError(f"the upstream engine {what_it_did}", code="upstream_failed", status=502)


def upstream_unavailable(what_it_did: str) -> UpstreamError:
    return UpstreamError(f"the upstream engine {what_it_did}", code="upstream_unavailable", status=503)


def translate_error(error: Any, status: int | None = None) -> UpstreamError:
    """Translate an error that an engine sent: a string or an object, at the top level or under `error`."""
    if isinstance(error, dict):
        error = error.get("error", error)
    if isinstance(error, dict):
        status = status or error.get("code")
        error = error.get("message") or error.get("detail") or error
    text = " ".join(str(error).split())[:300]
    match status:
        case 400 | 413 | 422:
            return UpstreamError(f"the upstream engine refused the request: {text}", code="upstream_refused")
        case 401 | 403:
            return upstream_failed(f"denies access ({status}); see --upstream-api-key")
        case 429 | 503:
            return upstream_unavailable(f"is busy or not ready: {text}")
    return upstream_failed(f"failed ({status}): {text}" if status else f"failed: {text}")
