"""Brings the many legal spellings of a conversation to one, whatever the template.

Afterwards every message has a string `content`, and no null field, empty `tool_calls` or `developer`
role. Arguments are a valid JSON object, as text or parsed, and results follow their calls in order.
"""

import re
from itertools import groupby, takewhile

from streamsvc.protocol.request import Json
from streamsvc.protocol.text import as_object

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def normalise(messages: list[Json], reasoning_block: re.Pattern[str] | None = None) -> list[Json]:
    """`reasoning_block` matches reasoning at the start of an assistant's content, if that is to count."""
    messages = [_normalise_message(message, reasoning_block) for message in messages]
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) > 1:
        messages[: len(leading)] = [merged(leading)]

    ordered: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        callers = takewhile(lambda message: "tool_calls" in message, reversed(ordered) if is_result else ())
        calls = [call for message in reversed(list(callers)) for call in message["tool_calls"]]
        ordered += _in_call_order(list(run), calls)
    return ordered


def merged(messages: list[Json]) -> Json:
    return messages[-1] | {"content": paragraphs(*(message["content"] for message in messages))}


def continued(begun: Json, rest: Json) -> Json:
    """An assistant's message that the client began and the model finished."""
    begun = _normalise_message(begun, None)
    reasoning = reasoning_of(begun) + reasoning_of(rest)
    whole = rest | {"content": begun["content"] + rest["content"]}
    return whole | {"reasoning_content": reasoning} if reasoning else whole


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def reasoning_of(message: Json) -> str:
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def with_reasoning(message: Json, text: str) -> Json:
    """Under every name, since each template reads another."""
    return message | dict.fromkeys(REASONING_FIELDS, text)


def _normalise_message(sent: Json, reasoning_block: re.Pattern[str] | None) -> Json:
    message = {key: value for key, value in sent.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if not isinstance(content := message.setdefault("content", ""), str):
        message["content"] = "".join(part if isinstance(part, str) else part["text"] for part in content)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_normalise_call(call) for call in calls]

    reasoning = reasoning_of(message)
    unreasoned = message["role"] == "assistant" and not reasoning
    if reasoning_block and unreasoned and (block := reasoning_block.match(message["content"])):
        reasoning, message["content"] = block[1].strip("\n"), message["content"][block.end() :]
    return with_reasoning(message, reasoning) if reasoning or message.keys() & REASONING_FIELDS else message


def _normalise_call(call: Json) -> Json:
    # Clients resend their history unchanged, so refusing a cut-off call would end the conversation for good.
    arguments = call["function"].get("arguments")
    function = call["function"] | {"arguments": {} if as_object(arguments) is None else arguments}
    return {key: value for key, value in call.items() if value is not None} | {
        "type": "function",
        "function": function,
    }


def _in_call_order(results: list[Json], calls: list[Json]) -> list[Json]:
    """Most templates print no ids, so position is all that ties a result to its call."""
    order = {call["id"]: index for index, call in enumerate(calls) if "id" in call}
    if len(order) < len(calls):  # ids are missing or repeated, so they say nothing
        return results
    return sorted(results, key=lambda result: order.get(result.get("tool_call_id"), len(order)))
