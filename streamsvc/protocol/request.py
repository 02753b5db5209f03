"""The request, which is the body of OpenAI's chat completions on every route."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from streamsvc.protocol import limits
from streamsvc.protocol.dialects import refuse_what_would_matter, with_one_thinking_setting
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.text import well_formed

Json = dict[str, Any]
T = TypeVar("T")

_TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text"

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Positive = Annotated[int, Meta(ge=1)]
_Name = Annotated[str, Meta(min_length=1)]
_Stop = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]


class _Named(Struct, frozen=True):
    name: str


class NamedTool(Struct, frozen=True, tag="function"):
    function: _Named


class _Allowed(Struct, frozen=True):
    tools: Annotated[list[NamedTool], Meta(min_length=1)]
    mode: Literal["auto", "required"] = "auto"


class AllowedTools(Struct, frozen=True, tag="allowed_tools"):
    allowed_tools: _Allowed


class _Schema(Struct, frozen=True):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    schema: Json | None = None  # llama.cpp's place for it


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Request(Struct, frozen=True):
    # Messages and tools stay as they were sent: templates print their keys, in their order.
    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = []
    model: str | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None

    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat("text")
    thinking_budget: Annotated[int, Meta(ge=0)] | None = None

    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.STOP_STRINGS)] = []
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
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0

    # These shape the response of one route each.
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_strs: bool = False

    @property
    def thinking(self) -> bool | None:
        """None leaves it to the template."""
        if self.enable_thinking is None and self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.enable_thinking

    @property
    def variables(self) -> Json:
        """For the template."""
        switches = {} if self.thinking is None else thinking_switches(self.thinking)
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return switches | effort | self.chat_template_kwargs

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


def thinking_switches(on: bool) -> Json:
    return {"enable_thinking": on, "thinking": on}


class Part(Struct):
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
    content: str | list[str | Part] | UnsetType | None = UNSET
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
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Conversation(Struct):
    """Checks the parts of messages and tools that the service itself reads."""

    messages: list[_Message]
    tools: list[_Tool] = []


def given_fields(body: Any) -> Json:
    """A null counts as absent."""
    if not isinstance(body, dict):
        raise RequestError("a request must be a JSON object")
    for name, most in (("messages", limits.MESSAGES), ("input", limits.ITEMS), ("tools", limits.TOOLS)):
        if isinstance(given := body.get(name), list | tuple) and len(given) > most:
            raise RequestError(f"`{name}` has {len(given):,} entries, and the limit is {most:,}", param=name)
    return {name: value for name, value in well_formed(body).items() if value is not None}


def checked(value: Json, shape: type[T], where: str = "", *, strict: bool = True) -> T:
    """`where` is the place of `value` in the request. Unless `strict`, 64.0 is an integer."""
    try:
        return msgspec.convert(value, shape, strict=strict)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)[^`]*`$", str(error))
        problem = _shorten(f"{where}: {error}".removeprefix(": "))
        raise RequestError(problem, param=where or (field[1] if field else None)) from None


def parse_request(body: Any) -> Request:
    fields = with_one_thinking_setting(given_fields(body))
    refuse_what_would_matter(fields, Request.__struct_fields__)
    request, conversation = checked(fields, Request, strict=False), checked(fields, _Conversation)
    for index, message in enumerate(conversation.messages):
        _check_message(message, f"messages[{index}]")
    for param, schema in (
        ("response_format", request.response_format),
        *(("tools", t) for t in request.tools),
    ):
        if (size := len(msgspec.json.encode(schema))) > limits.SCHEMA_BYTES:
            problem = f"a schema in `{param}` has {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}"
            raise RequestError(problem, param=param)
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise RequestError("`max_tokens` and `max_completion_tokens` disagree", param="max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true", param="top_logprobs")
    return request


def _check_message(message: _Message, where: str) -> None:
    if message.content is UNSET and message.role != "assistant":  # its text may be under a wrong key
        raise RequestError(f"{where} has no `content`", param=where)
    if message.tool_calls and message.role != "assistant":
        raise RequestError(f"{where} has `tool_calls`, which only an assistant makes", param=where)
    if isinstance(message.content, list):
        text_of(message.content, where)


def text_of(content: str | Sequence[str | Part], where: str) -> str:
    def text(part: str | Part) -> str:
        if isinstance(part, str):
            return part
        if part.type not in _TEXT_PARTS:
            problem = f"{where} has a part of type {part.type!r}, which is not supported: only text is"
            raise RequestError(_shorten(problem), code="unsupported_content", param=where)
        if part.text is None:
            raise RequestError(f"{where} has a text part without `text`", param=where)
        return part.text

    return content if isinstance(content, str) else "".join(map(text, content))


def _shorten(message: str) -> str:
    """An error may quote the request, at any length. Its two ends name the cause and the place."""
    return message if len(message) <= 300 else f"{message[:150]}…{message[-150:]}"
