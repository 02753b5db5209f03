"""The one path: request in, frames out. Every transport and the offline API go through here."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from streamsvc.backends.interface import Backend, Job, Sampling
from streamsvc.chat.codec import Codec
from streamsvc.chat.parsing.parser import Prompt
from streamsvc.pipeline.generation import Generation, Traffic, Watcher
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError, shutting_down
from streamsvc.protocol.request import Json, Request, parse_request
from streamsvc.protocol.stored_turn import Past

T = TypeVar("T")

_LAST_FRAMES_SECONDS = 1.0
_GREEDY_BELOW = 1e-5  # a smaller temperature would overflow float32 logits
_SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class Pipeline:
    def __init__(self, name: str, codec: Codec, backend: Backend, sampling_defaults: Json) -> None:
        self.name, self.codec, self.backend = name, codec, backend
        self._sampling_defaults = sampling_defaults
        self.traffic = Traffic()
        self.max_queue: int | None = None
        self._draining = False
        self._threads = ThreadPoolExecutor(thread_name_prefix="encoder")

    async def prompt(self, body: Any) -> Prompt:
        """Off the event loop, since a long prompt takes a tenth of a second and more."""
        return await self.in_turn(self._prompt, body, max(limits.COUNTED_TOKENS, self.backend.max_model_len))

    async def accept(
        self, body: Any, id: str = "", watcher: Watcher | None = None, past: Past | None = None
    ) -> Generation:
        """Check and encode a request. Nothing is generated until its frames are read."""
        self.check_health()
        try:
            prompt, job = await self.in_turn(self._prepare, body, past)
        except asyncio.CancelledError:
            if watcher:
                watcher.failed("disconnected", None)
            raise
        parser = self.codec.parser(prompt, id, self.name)
        return Generation(id, prompt.request, self.backend, job, parser, self.traffic, watcher)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give open ones this long, and end the rest with an error."""
        self._draining = True
        await self._quiet(seconds)
        for generation in list(self.traffic.open):
            generation.fail(shutting_down())
        await self._quiet(_LAST_FRAMES_SECONDS)

    def check_health(self) -> None:
        if self._draining:
            raise shutting_down()
        if fault := self.backend.fault:
            raise RequestError(fault.message, code=fault.code, status=fault.status)

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            problem = f"unknown model {name[:100]!r}: the one served is {self.name!r}"
            raise RequestError(problem, code="model_not_found", param="model", status=404)

    async def in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run work on a request in a thread. It holds a place in the queue, even once its client has left."""
        if self.max_queue and self.traffic.queued >= self.max_queue:
            problem = f"the queue is full: {self.max_queue:,} requests are waiting (--max-queue)"
            raise RequestError(problem, code="queue_full", status=429)
        self.traffic.encoding.add(future := self._threads.submit(work, *arguments))
        try:
            return await asyncio.wrap_future(future)
        finally:
            future.add_done_callback(self.traffic.encoding.discard)

    async def _quiet(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.traffic.encoding or self.traffic.open:  # noqa: ASYNC110 (it happens once)
                    await asyncio.sleep(0.02)

    def _prepare(self, body: Any, past: Past | None) -> tuple[Prompt, Job]:
        prompt = self._prompt(body, self.backend.max_model_len, past)
        self.backend.check(job := self._job(prompt))
        return prompt, job

    def _prompt(self, body: Any, most: int, past: Past | None = None) -> Prompt:
        request = parse_request(body)
        self.check_model(request.model)
        return self.codec.encode(request, most, past)

    def _job(self, prompt: Prompt) -> Job:
        request, window, vocab_size = prompt.request, self.backend.max_model_len, self.backend.vocab_size
        room = window - len(prompt.ids)
        if room < 1:
            problem = (
                f"the prompt has {len(prompt.ids)} tokens, and the window holds {window}, the reply included"
            )
            raise RequestError(problem, code="context_length_exceeded", param="messages")
        for param, ids in (("messages", prompt.ids), ("logit_bias", request.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
                raise RequestError(f"`{param}` has a token id outside the model's {vocab_size}", param=param)
        max_tokens = min(request.max_tokens or request.max_completion_tokens or room, room)
        stop_ids = frozenset() if request.ignore_eos else self.codec.stop_ids
        top = request.top_logprobs if request.logprobs else None
        sampling, constraint = self._sampling(request), self.codec.constraint(prompt)
        return Job(prompt.ids, max_tokens, stop_ids, sampling, constraint, top, request.cache_salt)

    def _sampling(self, request: Request) -> Sampling:
        asked = {name: value for name in _SAMPLING if (value := getattr(request, name)) is not None}
        settings = self._sampling_defaults | asked
        if settings.get("temperature", 0) < _GREEDY_BELOW:
            settings["temperature"] = 0.0
        if not 0 < settings.get("top_k", 0) < self.backend.vocab_size:
            settings["top_k"] = 0
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        return Sampling(**settings, logit_bias=request.logit_bias, seed=seed, seeded=request.seed is not None)
