"""Checks of a single turn with tools: parallel calls, and each kind of `tool_choice`."""

import json

from loadtest.model_check.expectations import describe, expect_call, expect_finished
from loadtest.model_check.session import CheckSession, conversation
from loadtest.model_check.tools import TOOLS
from loadtest.model_check.verdicts import NotApplicable, OurFault, quoted
from streamsvc.protocol.reply import Call, Reply

_WEATHER_QUESTION = "What is the weather in Oslo?"


async def parallel_calls(session: CheckSession) -> str:
    if session.markers.format.grammar.call_stands_alone:
        raise NotApplicable("this format has one call a turn")
    turn = await session.ask(conversation("Get the weather in Paris and in Rome, both at once."), tools=TOOLS)
    expect_call(session.markers, turn, "get_weather", "Paris")
    expect_call(session.markers, turn, "get_weather", "Rome")
    return describe(turn.reply.tool_calls)


async def tool_choice_none(session: CheckSession) -> str:
    """The question invites a call."""
    reply = (await session.ask(conversation(_WEATHER_QUESTION), tools=TOOLS, tool_choice="none")).reply
    if reply.tool_calls:
        raise OurFault(f"a call came although none is allowed: {quoted(describe(reply.tool_calls))}")
    return f"no call, and {quoted(reply.content)}"


async def tool_choice_required(session: CheckSession) -> str:
    """The question needs no call."""
    turn = await session.ask(conversation("Which country is Oslo in?"), tools=TOOLS, tool_choice="required")
    _check_forced_calls(turn.reply)
    return describe(turn.reply.tool_calls)


async def tool_choice_named(session: CheckSession) -> str:
    """The question invites a call to the other tool."""
    choice = {"type": "function", "function": {"name": "read_file"}}
    reply = (await session.ask(conversation(_WEATHER_QUESTION), tools=TOOLS, tool_choice=choice)).reply
    if len(reply.tool_calls) > 1 or any(call.name != "read_file" for call in reply.tool_calls):
        raise OurFault(f"one call to read_file was enforced, but got {quoted(describe(reply.tool_calls))}")
    _check_forced_calls(reply)
    return describe(reply.tool_calls)


def _check_forced_calls(reply: Reply) -> None:
    if reply.content.strip():
        raise OurFault(f"text came where only calls are allowed: {quoted(reply.content)}")
    expect_finished(reply)
    if not reply.tool_calls:
        raise OurFault("no call came although one is required")
    for call in reply.tool_calls:
        if not _fits_its_tool(call):
            raise OurFault(f"a forced call breaks its tool's schema: {quoted(describe([call]))}")


def _fits_its_tool(call: Call) -> bool:
    """Every parameter of these tools is a required string."""
    required = {tool["function"]["name"]: tool["function"]["parameters"]["required"] for tool in TOOLS}
    if not call.complete or call.name not in required:
        return False
    arguments = json.loads(call.arguments)
    if not isinstance(arguments, dict) or list(arguments) != required[call.name]:
        return False
    return all(isinstance(value, str) for value in arguments.values())
