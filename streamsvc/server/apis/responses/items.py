"""Translates the Responses API's items into chat messages. The items of one reply become one message."""

from typing import Any, Literal

from msgspec import Struct

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, Part, checked, split_answer, text_of
from streamsvc.server.apis.responses.tools import qualified_name


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[str | Part]


class _ReasoningItem(Struct):
    # Only `content` is read: a summary, or another provider's encrypted text, is not this model's reasoning.
    content: list[Part] | None = None


class _FunctionCallItem(Struct):
    call_id: str
    name: str
    arguments: Any = None
    namespace: str | None = None


class _FunctionOutputItem(Struct):
    call_id: str
    output: str | list[str | Part]


def messages_of(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    previous_kind = None
    for index, item in enumerate(items):
        where = f"input[{index}]"
        kind = item.get("type") or "message"
        match kind:
            case "message":
                message = checked(item, _MessageItem, where)
                if message.role == "assistant":
                    if previous_kind == "message":
                        messages.append({"role": "assistant", "content": ""})
                    _append_answer(_current_reply(messages), message.content, where)
                else:
                    messages.append({"role": message.role, "content": text_of(message.content, where)})
            case "reasoning":
                reasoning = checked(item, _ReasoningItem, where)
                if text := "".join(split_answer(reasoning.content or "", where)):
                    _append_text(_current_reply(messages), "reasoning_content", text)
            case "function_call":
                call = checked(item, _FunctionCallItem, where)
                function = {"name": qualified_name(call.name, call.namespace), "arguments": call.arguments}
                tool_calls = _current_reply(messages).setdefault("tool_calls", [])
                tool_calls.append({"id": call.call_id, "type": "function", "function": function})
            case "function_call_output":
                result = checked(item, _FunctionOutputItem, where)
                text = text_of(result.output, where)
                messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
            case _:
                advice = "; send the item itself" if kind == "item_reference" else ""
                problem = f"{where} has the type {str(kind)[:60]!r}, which is not supported{advice}"
                raise RequestError(problem, code="unsupported_content", param=where)
        previous_kind = kind
    return messages


def _current_reply(messages: list[Json]) -> Json:
    """The assistant message that `messages` ends with, which is added if need be."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _append_answer(message: Json, content: str | list[str | Part], where: str) -> None:
    thought, text = split_answer(content, where)
    if thought.strip() not in message.get("reasoning_content", ""):  # it may repeat a reasoning item
        _append_text(message, "reasoning_content", thought)
    _append_text(message, "content", text)


def _append_text(message: Json, field: str, text: str) -> None:
    earlier = message.get(field, "")
    would_run_together = earlier[-1:].strip() and text[:1].strip()
    separator = "\n\n" if would_run_together else ""
    message[field] = earlier + separator + text
