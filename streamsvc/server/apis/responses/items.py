"""Items, as chat messages. The items of one reply become one message."""

from typing import Any, Literal

from msgspec import Struct

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, Part, checked, text_of
from streamsvc.server.apis.responses.tools import qualified


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[str | Part]


class _Reasoning(Struct):
    content: list[Part] | None = None  # a summary, or another provider's encrypted text, is not the model's


class _Call(Struct):
    call_id: str
    name: str
    arguments: Any = None
    namespace: str | None = None


class _Result(Struct):
    call_id: str
    output: str | list[str | Part]


def messages_of(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    previous = None

    def reply(*, apart: bool = False) -> Json:
        if apart or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        where = f"input[{index}]"
        match kind := item.get("type") or "message":
            case "message":
                message = checked(item, _Message, where)
                text = text_of(message.content, where)
                if message.role == "assistant":
                    _add(reply(apart=previous == kind), "content", text)
                else:
                    messages.append({"role": message.role, "content": text})
            case "reasoning":
                if text := text_of(checked(item, _Reasoning, where).content or "", where):
                    _add(reply(), "reasoning_content", text)
            case "function_call":
                call = checked(item, _Call, where)
                function = {"name": qualified(call.name, call.namespace), "arguments": call.arguments}
                made = {"id": call.call_id, "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(made)
            case "function_call_output":
                result = checked(item, _Result, where)
                text = text_of(result.output, where)
                messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
            case _:
                advice = "; send the item itself" if kind == "item_reference" else ""
                problem = f"{where} has the type {str(kind)[:60]!r}, which is not supported{advice}"
                raise RequestError(problem, code="unsupported_content", param=where)
        previous = kind
    return messages


def _add(message: Json, field: str, text: str) -> None:
    before = message.get(field, "")
    run_together = before[-1:].strip() and text[:1].strip()
    message[field] = before + "\n\n" * bool(run_together) + text
