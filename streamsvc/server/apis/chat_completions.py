"""Frames in the shapes of OpenAI's chat completions."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import (
    Candidate,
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
from streamsvc.protocol.request import Json, Request

ReasoningField = Literal["reasoning_content", "reasoning"]


class Completion:
    """One request's response, whole or in chunks."""

    def __init__(self, id: str, model: str, request: Request, reasoning_field: ReasoningField) -> None:
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._request, self._reasoning_field = request, reasoning_field
        self._tokens: list[Token] = []  # they wait for the chunk that has their text

    def whole(self, reply: Reply) -> Json:
        message = reply.message
        if reply.reasoning:
            message[self._reasoning_field] = message.pop("reasoning_content")
        if reply.tool_calls and not reply.content:
            message["content"] = None
        logprobs = {"content": token_logprobs(reply.logprobs)} if self._request.logprobs else None
        choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply.usage)}

    def chunks(self, frames: Iterable[Frame]) -> Iterator[Json]:
        for frame in frames:
            match frame:
                case Content(text=text):
                    yield self._delta({"content": text})
                case Reasoning(text=text):
                    yield self._delta({self._reasoning_field: text})
                case ToolArgs(index=index, text=text):
                    yield self._delta({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
                case ToolCall(index=index, call_id=id, name=name):
                    call = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
                    yield self._delta({"tool_calls": [{"index": index} | call]})
                case Logprobs(tokens=tokens):
                    self._tokens += tokens
                case Start():
                    yield self._delta({"role": "assistant"})
                case Done(finish_reason=reason, usage=usage):
                    yield self._delta({}, reason)
                    if self._request.stream_options.include_usage:
                        yield self._chunk([]) | {"usage": _usage(usage)}

    def _delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice: Json = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        if self._tokens:
            choice["logprobs"], self._tokens = {"content": token_logprobs(self._tokens)}, []
        return self._chunk([choice])

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": "chat.completion.chunk", "choices": choices}


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def token_logprobs(tokens: list[Token]) -> list[Json]:
    def entry(token: Candidate) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": token.bytes}

    return [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
