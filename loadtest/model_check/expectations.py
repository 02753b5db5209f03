"""What checks expect of the model. The audit has already compared these replies with their ids."""

import json
import re

from loadtest.model_check.audit import AuditedTurn
from loadtest.model_check.passages import Markers
from loadtest.model_check.verdicts import ModelMistake, OurFault, quoted
from streamsvc.protocol.reply import Call, Reply


def describe(calls: list[Call]) -> str:
    return ", ".join(f"{call.name}({call.arguments})" for call in calls)


def is_call_to(call: Call, name: str, value: str) -> bool:
    """Whether it is a whole call to `name`, with `value` in its one argument."""
    if not call.complete or call.name != name:
        return False
    arguments = json.loads(call.arguments)
    if not isinstance(arguments, dict) or len(arguments) != 1:
        return False
    (given,) = arguments.values()
    return value.lower() in str(given).lower()


def expect_finished(reply: Reply) -> None:
    if reply.finish_reason == "length":
        written = describe(reply.tool_calls) or reply.content or reply.reasoning
        raise ModelMistake(f"ran out of tokens after {reply.usage.completion_tokens}: {quoted(written)}")


def expect_answer(reply: Reply, wanted: str) -> None:
    if wanted in reply.content:
        return
    expect_finished(reply)
    if reply.tool_calls:
        raise ModelMistake(f"called {quoted(describe(reply.tool_calls))} where an answer was due")
    raise ModelMistake(f"the answer lacks {wanted!r}: {quoted(reply.content)}")


def expect_call(markers: Markers, turn: AuditedTurn, name: str, value: str) -> None:
    reply = turn.reply
    expect_finished(reply)
    if any(is_call_to(call, name, value) for call in reply.tool_calls):
        return

    spelled_calls = [markers.spell(passage.ids) for passage in turn.passages if passage.kind == "call"]
    sent = reply.reasoning + reply.content + describe(reply.tool_calls)
    if any(value in text for text in spelled_calls) and value not in sent:
        raise OurFault(f"the ids spell a call with {value!r}, but the frames have {quoted(sent)}")

    if reply.tool_calls:
        raise ModelMistake(f"called {quoted(describe(reply.tool_calls))}, not {name} with {value!r}")
    if spelled_calls:
        raise ModelMistake(f"wrote a malformed call: {quoted(spelled_calls[0])}")
    if re.search(rf"""["'=:]{name}\b|{name}\(""", reply.content):
        raise ModelMistake(f"spelled a call without its markers: {quoted(reply.content)}")
    raise ModelMistake(f"chose not to call {name}: {quoted(reply.content)}")
