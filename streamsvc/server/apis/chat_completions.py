"""OpenAI's chat completions. Its body is our own request, so only the frames need translating."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any, Self

import msgspec

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import (
    Content,
    Done,
    Frame,
    Logprobs,
    Reasoning,
    Start,
    Token,
    ToolArgs,
    ToolCall,
    Usage,
)
from streamsvc.protocol.reply import Reply
from streamsvc.protocol.request import Json
from streamsvc.server.apis.interface import RequestContext, Translation
from streamsvc.server.apis.openai_shapes import token_logprobs
from streamsvc.server.transport import sse
from streamsvc.server.transport.http import Response, json_response

Chunk = Json | msgspec.Raw  # `Raw` is already encoded

_END_OF_STREAM = msgspec.Raw(b"[DONE]")
_encode_json = msgspec.json.Encoder().encode


class ChatCompletionTranslation(Translation[Chunk]):
    def __init__(self, context: RequestContext, generation: Generation, model: str) -> None:
        super().__init__(context, generation)
        self._request = generation.request
        self._reasoning_field = context.server.reasoning_field
        self._common_fields = {"id": generation.id, "created": int(time.time()), "model": model}
        self._pending_logprobs: list[Token] = []  # they go in the chunk that has their text

        # Nearly every chunk is one content delta, so the JSON around its text is encoded only once.
        sample = _encode_json(self._delta({"content": "*"}))
        self._before_content, _, self._after_content = sample.rpartition(b'"*"')

    @classmethod
    async def accept(cls, context: RequestContext, body: Any) -> Self:
        pipeline = context.server.ready_pipeline()
        generation = await pipeline.accept(body, f"chatcmpl-{context.trace.id}", context.trace)
        return cls(context, generation, pipeline.name)

    def events(self, frames: list[Frame]) -> list[Chunk]:
        if len(frames) == 1 and isinstance(frames[0], Content) and not self._pending_logprobs:
            return [msgspec.Raw(self._before_content + _encode_json(frames[0].text) + self._after_content)]
        return [chunk for frame in frames for chunk in self._chunks(frame)]

    def failure_event(self, error: RequestError) -> Chunk:
        """It takes the place of the finish reason and of `[DONE]`."""
        return self.error_body(error)

    def to_sse(self, event: Chunk) -> bytes:
        return sse.event(event)

    async def respond(self) -> Response:
        if self._request.stream:
            return await super().respond()
        reply = await self.generation.reply()
        if reply.logprobs:  # a long reply has hundreds of thousands of them to reshape
            return json_response(await asyncio.to_thread(self._completion, reply))
        return json_response(self._completion(reply))

    def _completion(self, reply: Reply) -> Json:
        message = reply.message
        if reply.reasoning:
            message[self._reasoning_field] = message.pop("reasoning_content")
        if reply.tool_calls and not reply.content:
            message["content"] = None
        logprobs = {"content": token_logprobs(reply.logprobs)} if self._request.logprobs else None
        choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}
        usage = _usage(reply.usage)
        return {**self._common_fields, "object": "chat.completion", "choices": [choice], "usage": usage}

    def _chunks(self, frame: Frame) -> Iterator[Chunk]:
        match frame:
            case Start():
                yield self._delta({"role": "assistant"})
            case Reasoning(text=text):
                yield self._delta({self._reasoning_field: text})
            case Content(text=text):
                yield self._delta({"content": text})
            case ToolCall(index=index, call_id=id, name=name):
                function = {"name": name, "arguments": ""}
                call = {"index": index, "id": id, "type": "function", "function": function}
                yield self._delta({"tool_calls": [call]})
            case ToolArgs(index=index, text=text):
                yield self._delta({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
            case Logprobs(tokens=tokens):
                self._pending_logprobs += tokens
            case Done(finish_reason=reason, usage=usage):
                yield self._delta({}, reason)
                if self._request.stream_options.include_usage:
                    yield self._chunk([]) | {"usage": _usage(usage)}
                yield _END_OF_STREAM

    def _delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice: Json = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        if self._pending_logprobs:
            choice["logprobs"] = {"content": token_logprobs(self._pending_logprobs)}
            self._pending_logprobs = []
        return self._chunk([choice])

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._common_fields, "object": "chat.completion.chunk", "choices": choices}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
