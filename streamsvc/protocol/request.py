"""The request, which is the body of OpenAI's chat completions on every route."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.text import well_formed

Json = dict[str, Any]

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Positive = Annotated[int, Meta(ge=1)]
_Name = Annotated[str, Meta(min_length=1)]
_Stop = Annotated[str, Meta(max_length=1000)]

# OpenAI's fields that don't bear on what is generated.
_BOOKKEEPING = {
    "stream",
    "stream_options",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
}

# Fields that are implemented for these values alone. Any other is refused, never ignored.
_ONLY: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto",),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "thinking_budget": (),
}


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    # Messages and tools stay as they were sent: templates print their keys, in their order.
    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = []
    model: str | None = None

    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] = []
    ignore_eos: bool = False

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class _Part(Struct):
    type: str = "text"
    text: str | None = None


class _Called(Struct):
    name: str
    arguments: Any = None


class _Call(Struct):
    function: _Called
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | _Part] | UnsetType | None = UNSET
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: None = None


class _Function(Struct):
    name: _Name
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Conversation(Struct):
    """Checks the parts of messages and tools that the service itself reads."""

    messages: list[_Message]
    tools: list[_Tool] = []


def parse_request(body: Any) -> Request:
    if not isinstance(body, dict):
        raise RequestError("a request must be a JSON object")
    fields = {k: v for k, v in well_formed(body).items() if v is not None and k not in _BOOKKEEPING}
    for name, values in _ONLY.items():
        if name in fields and fields.pop(name) not in values:
            allowed = f" other than {msgspec.json.encode(values[0]).decode()}" if values else ""
            raise RequestError(
                f"`{name}`{allowed} is not supported", code="unsupported_parameter", param=name
            )
    try:
        request = msgspec.convert(fields, Request, strict=False)  # so that 64.0 is an integer
        conversation = msgspec.convert(fields, _Conversation)
    except msgspec.ValidationError as error:
        raise RequestError(_shorten(str(error))) from None
    for index, message in enumerate(conversation.messages):
        _check_message(message, f"messages[{index}]")
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise RequestError("`max_tokens` and `max_completion_tokens` disagree", param="max_tokens")
    return request


def _check_message(message: _Message, where: str) -> None:
    if message.content is UNSET and message.role != "assistant":  # its text may be under a wrong key
        raise RequestError(f"{where} has no `content`", param=where)
    if message.tool_calls and message.role != "assistant":
        raise RequestError(f"{where} has `tool_calls`, which only an assistant makes", param=where)
    for part in message.content if isinstance(message.content, list) else ():
        if isinstance(part, str):
            continue
        if part.type not in ("text", "input_text", "output_text"):
            problem = f"{where} has a part of type {part.type!r}, which is not supported: only text is"
            raise RequestError(_shorten(problem), code="unsupported_content", param=where)
        if part.text is None:
            raise RequestError(f"{where} has a text part without `text`", param=where)


def _shorten(message: str) -> str:
    """An error may quote the request, at any length. Its two ends name the cause and the place."""
    return message if len(message) <= 300 else f"{message[:150]}…{message[-150:]}"
