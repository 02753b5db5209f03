"""Another server as the engine. It is sent ids and sends ids back, so it never sees a template."""

from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import urlsplit

from streamsvc.protocol.errors import LoadError

UpstreamKind = Literal["auto", "vllm", "sglang", "llamacpp"]

DEFAULT_TIMEOUT = 300.0  # an engine is silent for as long as a request waits in its queue


@dataclass(frozen=True)
class UpstreamOptions:
    url: str
    kind: UpstreamKind = "auto"
    api_key: str | None = field(default=None, repr=False)
    timeout: float = DEFAULT_TIMEOUT  # the longest silence

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.root)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or parts.username or parts.query or parts.fragment:
            raise LoadError(
                "--upstream takes an address such as http://127.0.0.1:8080; a key goes in --upstream-api-key"
            )
        if self.kind not in get_args(UpstreamKind):
            raise LoadError(f"--upstream-kind must be one of {', '.join(get_args(UpstreamKind))}")
        if not 0 < self.timeout < float("inf"):
            raise LoadError("--upstream-timeout must be a number of seconds above 0")

    @classmethod
    def given(
        cls, url: str | None, kind: UpstreamKind, api_key: str | None, timeout: float
    ) -> "UpstreamOptions | None":
        if url is None and (kind, timeout) != ("auto", DEFAULT_TIMEOUT):
            raise LoadError("--upstream-kind and --upstream-timeout need --upstream")
        return None if url is None else cls(url, kind, api_key and api_key.strip(), timeout)

    @property
    def root(self) -> str:
        url = self.url if "://" in self.url else f"http://{self.url}"
        return url.rstrip("/").removesuffix("/v1")
