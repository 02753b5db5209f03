"""The one path: request in, frames out. Every transport and the offline API go through here."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any, Literal

from streamsvc.chat.codec import Codec
from streamsvc.chat.parser import Parser, Prompt
from streamsvc.engine.backend import Backend, Job, Output, Sampling
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Error, Frame
from streamsvc.protocol.reply import Reply
from streamsvc.protocol.request import Json, Request, parse_request

log = logging.getLogger(__name__)

_Ending = Literal["stop", "length", "cancelled"] | RequestError
Shortcut = Callable[[list[Frame]], bool]  # sends frames there and then, and says if there is room for more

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


class Generation:
    """One accepted request. Ids are parsed as they arrive, and frames wait, merging, for their reader."""

    def __init__(self, id: str, request: Request, backend: Backend, job: Job, parser: Parser) -> None:
        self.id, self.request = id, request
        self.error: RequestError | None = None  # why the batches ended without `Done`
        self._backend, self._job, self._parser = backend, job, parser
        self._abort: Callable[[], None] = lambda: None
        self._news = asyncio.Event()
        self._shortcut: Shortcut | None = None
        self._seq = 0
        self._latest = Output([])
        self._ending: _Ending | None = None

    async def batches(self, shortcut: Shortcut | None = None) -> AsyncGenerator[list[Frame], None]:
        """The frames that are ready, each time there are some. Closing it early aborts the job.

        While the reader waits here, deltas take the `shortcut`: waking a task costs as much as sending.
        """
        try:
            self._start()
            while True:
                ending = self._ending
                self._news.clear()
                frames = self._parser.take()
                if isinstance(ending, RequestError):
                    self.error = ending
                elif ending:
                    frames += self._parser.finish(ending, self._latest.cached_tokens, self._latest.generated)
                if frames:
                    self._seq += len(frames)
                    yield frames
                if ending:
                    return
                self._shortcut = shortcut
                await self._news.wait()
                self._shortcut = None
        finally:
            self._abort()

    async def reply(self) -> Reply:
        frames = [frame async for batch in self.batches() for frame in batch]
        if self.error:
            raise self.error
        return self._parser.reply(frames)

    def error_frame(self) -> Error:
        assert self.error
        return Error(self.id, self._seq, self.error.code, self.error.message)

    def cancel(self) -> None:
        self._end("cancelled")

    def fail(self, error: RequestError) -> None:
        self._end(error)

    def _start(self) -> None:
        try:
            if self._ending is None:
                self._abort = self._backend.submit(self._job, self._receive)
        except RequestError as error:
            self._end(error)

    def _receive(self, output: Output | RequestError) -> None:
        if isinstance(output, RequestError):
            self._end(output)
            return
        self._latest = output
        try:
            if output.logprobs:
                for id, scored in zip(output.token_ids, output.logprobs, strict=True):
                    self._parser.note_logprobs(scored)
                    self._parser.read([id])
            else:
                self._parser.read(output.token_ids)
        except Exception:  # a bug must end this request alone, not the backend's loop
            log.exception("the parser failed")
            self._end(RequestError("the output parser failed", code="internal_error", status=500))
        if output.finish or self._parser.finished:
            self._end(output.finish or "stop")
        elif self._shortcut is None:
            self._news.set()
        elif frames := self._parser.take():
            self._seq += len(frames)
            if not self._shortcut(frames):
                self._shortcut = None

    def _end(self, ending: _Ending) -> None:
        self._ending = self._ending or ending
        self._abort()
        self._news.set()


class Pipeline:
    def __init__(self, name: str, codec: Codec, backend: Backend, sampling_defaults: Json) -> None:
        self.name, self.codec, self.backend = name, codec, backend
        self._sampling_defaults = sampling_defaults

    async def prompt(self, body: Any) -> Prompt:
        """Off the event loop, since a long prompt takes a tenth of a second and more."""
        return await asyncio.to_thread(self._prompt, body)

    async def accept(self, body: Any, id: str = "") -> Generation:
        """Check and encode a request. Nothing is generated until its frames are read."""
        self.check_health()
        prompt, job = await asyncio.to_thread(self._prepare, body)
        return Generation(id, prompt.request, self.backend, job, self.codec.parser(prompt, id, self.name))

    def check_health(self) -> None:
        if fault := self.backend.fault:
            raise RequestError(fault.message, code=fault.code, status=fault.status)

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            problem = f"unknown model {name[:100]!r}: the one served is {self.name!r}"
            raise RequestError(problem, code="model_not_found", param="model", status=404)

    def _prepare(self, body: Any) -> tuple[Prompt, Job]:
        prompt = self._prompt(body)
        self.backend.check(job := self._job(prompt))
        return prompt, job

    def _prompt(self, body: Any) -> Prompt:
        request = parse_request(body)
        self.check_model(request.model)
        return self.codec.encode(request)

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
        return Job(
            prompt.ids, max_tokens, stop_ids, self._sampling(request), self.codec.constraint(prompt), top
        )

    def _sampling(self, request: Request) -> Sampling:
        asked = {name: value for name in _SAMPLING if (value := getattr(request, name)) is not None}
        settings = self._sampling_defaults | asked
        if settings.get("temperature", 0) < _GREEDY_BELOW:
            settings["temperature"] = 0.0
        if not 0 < settings.get("top_k", 0) < self.backend.vocab_size:
            settings["top_k"] = 0
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        return Sampling(**settings, logit_bias=request.logit_bias, seed=seed, seeded=request.seed is not None)
