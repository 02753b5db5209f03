"""Who may use the server: its API key, and the origins and host names by which pages may reach it."""

import logging
import re
import secrets
from base64 import urlsafe_b64encode
from collections.abc import Collection
from ipaddress import ip_address

from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport.http import Head

log = logging.getLogger(__name__)

_KEY_SUBPROTOCOL = b"streamsvc.key."  # browsers can set no other header on a WebSocket


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host.lower())


class Access:
    def __init__(
        self, api_key: str | None = None, origins: Collection[str] = (), hosts: Collection[str] = ()
    ) -> None:
        self._key = (api_key or "").encode()
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self._hosts = set(map(_name, hosts))
        self._local = True

    def bound_to(self, addresses: Collection[str]) -> None:
        self._local = all(map(is_loopback, addresses))
        if not (self._local or self._key):
            log.warning("Warning: anyone who can reach this port can use the model; see --api-key")

    def check_host(self, head: Head) -> None:
        """A page can point its own name at this machine, and is then of the same origin as the server."""
        name = _name(head.headers.get("host", "localhost"))
        if self._local and not (self._key or is_loopback(name)) and self._hosts.isdisjoint((name, "*")):
            problem = "this `Host` is not allowed; see --allow-host"
            raise RequestError(problem, code="host_not_allowed", status=403)

    def check_key(self, head: Head) -> None:
        if not self._key:
            return
        scheme, _, key = head.headers.get("authorization", "").partition(" ")
        attempts = [(key, self._key)] if scheme.lower() == "bearer" else []
        subprotocol = _KEY_SUBPROTOCOL + urlsafe_b64encode(self._key).rstrip(b"=")
        attempts += [
            (name, subprotocol) for name in head.headers.get("sec-websocket-protocol", "").split(",")
        ]
        if not any(
            secrets.compare_digest(given.strip(" ").encode("latin-1"), due) for given, due in attempts
        ):
            problem = "send the API key as `Authorization: Bearer KEY`"
            raise RequestError(problem, code="invalid_api_key", status=401)

    def check_origin(self, head: Head) -> None:
        """Browsers let any page open a WebSocket or POST a form to any host, this machine included."""
        origin = head.headers.get("origin", "").lower()
        own = origin.partition("://")[2] == head.headers.get("host", "").lower()
        own = own or head.headers.get("sec-fetch-site") == "same-origin"  # a proxy may rewrite `Host`
        if origin and not own and not self._allows(origin):
            problem = "this origin is not allowed; see --allow-origin"
            raise RequestError(problem, code="origin_not_allowed", status=403)

    def cors(self, head: Head) -> dict[str, str]:
        """The headers that let an allowed origin's page read a response, or send its request at all."""
        origin = head.headers.get("origin")
        if not origin or not self._allows(origin.lower()):
            return {"vary": "origin"} if self._origins else {}
        headers = {"vary": "origin", "access-control-allow-origin": origin}
        headers["access-control-expose-headers"] = "retry-after, x-request-id"
        if head.method == "OPTIONS":
            headers |= {
                "access-control-allow-methods": "GET, POST, DELETE",
                "access-control-allow-headers": head.headers.get("access-control-request-headers", "*"),
                "access-control-allow-private-network": "true",
                "access-control-max-age": "600",
            }
        return headers

    def _allows(self, origin: str) -> bool:
        return not self._origins.isdisjoint((origin, "*"))
