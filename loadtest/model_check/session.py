"""The checks' connection to the server. Every streamed reply is audited before a check sees it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp

from loadtest.model_check.audit import AuditedTurn, audit, tool_names
from loadtest.model_check.passages import Markers
from loadtest.model_check.verdicts import OurFault
from streamsvc import Client
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

# All checks share it. Without one, some templates write a long one of their own.
SYSTEM_MESSAGE = "You are a helpful assistant. Be brief."

REPLY_TOKENS = 96
UNBOUNDED_REASONING_TOKENS = 512  # the room for reasoning that can't be switched off or given a budget


class ServerUnderTest(NamedTuple):
    """A running server, and what its options mean for the checks."""

    address: str  # host and port
    api_key: str | None = None
    has_upstream: bool = False
    keeps_cache: bool = True  # False if a finished turn may leave the prefix cache while the checks run


def conversation(question: str) -> list[Json]:
    return [{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": question}]


class CheckSession:
    def __init__(
        self,
        target: ServerUnderTest,
        markers: Markers,
        client: Client,
        http: aiohttp.ClientSession,
        window: int,
    ) -> None:
        self.target = target
        self.markers = markers
        self.reports_ids = True  # False once the engine has refused logprobs
        self._client = client
        self._http = http
        self._window = window

    async def post(self, path: str, body: Json) -> Json:
        async with self._http.post(path, json=body) as response:
            answer: Json = await response.json()
        if not response.ok:
            raise RequestError(answer["error"]["message"], code=answer["error"]["code"])
        return answer

    async def tokenize(self, messages: list[Json], **fields: object) -> list[int]:
        """Thinking is off unless `fields` turn it on, here and in `ask`."""
        answer = await self.post("/tokenize", {"messages": messages, "enable_thinking": False, **fields})
        return list(answer["tokens"])

    async def ask(self, messages: list[Json], **fields: object) -> AuditedTurn:
        prompt = await self.tokenize(messages, **fields)
        request: Json = {"enable_thinking": False, "temperature": 0, "max_tokens": self.max_tokens(prompt)}
        request |= fields
        room = max(self._window - len(prompt), 1)
        request["max_tokens"] = min(request["max_tokens"], room)  # so that the audit knows the true limit
        for name in tool_names(request):
            if name not in self.markers.spell(prompt):
                raise OurFault(f"the tool {name} is missing from the prompt")

        with_ids = self.reports_ids
        try:
            frames = [frame async for frame in self._client.stream(messages, logprobs=with_ids, **request)]
        except RequestError as error:
            if not (with_ids and self.is_upstream_refusal(error) and "logprobs" in error.message):
                raise
            self.reports_ids = False
            return await self.ask(messages, **fields)
        return audit(self.markers, request, prompt, frames, with_ids=with_ids)

    def max_tokens(self, prompt: list[int]) -> int:
        if self.markers.format.header or self.markers.opens_reasoning(prompt):
            return REPLY_TOKENS + UNBOUNDED_REASONING_TOKENS
        return REPLY_TOKENS

    def is_upstream_refusal(self, error: RequestError) -> bool:
        refusals = ("unsupported_parameter", "unsupported_schema", "upstream_refused")
        return self.target.has_upstream and error.code in refusals


@asynccontextmanager
async def connect(target: ServerUnderTest, markers: Markers) -> AsyncIterator[CheckSession]:
    headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    no_timeout = aiohttp.ClientTimeout()  # each check has its own
    async with (
        Client(target.address, api_key=target.api_key) as client,
        aiohttp.ClientSession(f"http://{target.address}", headers=headers, timeout=no_timeout) as http,
    ):
        async with http.get("/v1/models") as response:
            model = (await response.json())["data"][0]
        yield CheckSession(target, markers, client, http, model["max_model_len"])
