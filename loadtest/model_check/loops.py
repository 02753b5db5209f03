"""A tool loop of three calls and an answer. Each file names the next, so no call can be made early."""

from typing import NamedTuple

from loadtest.model_check.audit import AuditedTurn
from loadtest.model_check.expectations import describe, expect_answer, expect_call, is_call_to
from loadtest.model_check.passages import Markers
from loadtest.model_check.session import SYSTEM_MESSAGE, CheckSession, conversation
from loadtest.model_check.tools import TOOLS
from loadtest.model_check.verdicts import Finding, ModelMistake, OurFault, Unclear, quoted
from streamsvc.chat.markers import Role
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.protocol.frames import Usage
from streamsvc.protocol.reply import Call, Reply
from streamsvc.protocol.request import Json

_QUESTION = "Find the password. Begin by reading the file start.txt."
_PASSWORD = "4817"

# The prefix cache keeps whole pages, so it may lack this many tokens of a finished turn.
_PAGE_TOKENS = 16


class _File(NamedTuple):
    path: str
    text: str


_FILES = [
    _File("start.txt", "The password is not here. Read the file maple.txt next."),
    _File("maple.txt", "The password is not here. Read the file otter.txt next."),
    _File("otter.txt", f"The password is {_PASSWORD}."),
]
_ROUNDS = [*_FILES, None]  # the file that each round must read; the last must answer


async def resent_loop(session: CheckSession) -> str:
    messages = conversation(_QUESTION)
    for number, file in enumerate(_ROUNDS, start=1):
        try:
            turn = await session.ask(messages, tools=TOOLS)
            _expect_step(session.markers, turn, file)
            if file:
                messages += [turn.reply.message, _result(turn.reply, file)]
                next_prompt = await session.tokenize(messages, tools=TOOLS)
                _check_past_call(session.markers, turn.prompt, next_prompt, file)
        except Finding as finding:
            raise type(finding)(f"round {number}: {finding}") from None
    return f"{len(_FILES)} calls, then {quoted(turn.reply.content)}"


async def chained_loop(session: CheckSession) -> str:
    messages = conversation(_QUESTION)  # never sent whole, but needed to judge the chained turns
    chaining: Json = {"input": _QUESTION}
    previous = None
    for number, file in enumerate(_ROUNDS, start=1):
        try:
            prompt = await session.tokenize(messages, tools=TOOLS)
            reply = await _create_response(session, chaining, session.max_tokens(prompt))
            turn = AuditedTurn(prompt, reply, [])
            if previous:
                await _check_reuse(session, messages[:-2], previous, turn)
            await _expect_chained_step(session, messages, turn, file)
        except Finding as finding:
            raise type(finding)(f"round {number}: {finding}") from None
        if file:
            messages += [reply.message, _result(reply, file)]
            output = {"type": "function_call_output", "call_id": reply.tool_calls[0].id, "output": file.text}
            chaining = {"previous_response_id": reply.id, "input": [output]}
            previous = turn
    cached = f"{reply.usage.cached_tokens} of {reply.usage.prompt_tokens} prompt tokens cached"
    return f"{len(_FILES)} calls, then {quoted(reply.content)}; {cached}"


def _result(reply: Reply, file: _File) -> Json:
    return {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": file.text}


def _expect_step(markers: Markers, turn: AuditedTurn, file: _File | None) -> None:
    if file is None:
        expect_answer(turn.reply, _PASSWORD)
        return
    expect_call(markers, turn, "read_file", file.path)
    calls = turn.reply.tool_calls
    if len(calls) > 1:
        extra = [call for call in calls if not is_call_to(call, "read_file", file.path)] or calls[1:]
        raise ModelMistake(f"also called {quoted(describe(extra))}, before it had a result")


def _check_past_call(markers: Markers, prompt: list[int], next_prompt: list[int], file: _File) -> None:
    added = next_prompt[shared_length(prompt, next_prompt) :]
    text = markers.spell(added)
    if "read_file" not in text or file.path not in text:
        raise OurFault(f"the call is missing from the next prompt, which adds {quoted(text)}")
    if file.text not in text:
        raise OurFault(f"the result is missing from the next prompt, which adds {quoted(text)}")
    if markers.format.unmarked_calls:
        return
    for id in markers.ids_with(Role.CALL, Role.CALL_END):
        if id not in added:
            raise OurFault(f"the next prompt shows the call without a real {markers.spell([id])}")


async def _create_response(session: CheckSession, chaining: Json, max_tokens: int) -> Reply:
    request = {
        "instructions": SYSTEM_MESSAGE,
        "tools": [{"type": "function", **tool["function"]} for tool in TOOLS],
        "enable_thinking": False,
        "temperature": 0,
        "max_output_tokens": max_tokens,
    }
    response = await session.post("/v1/responses", request | chaining)

    texts = {"reasoning": "", "message": ""}
    calls = []
    for item in response["output"]:
        if item["type"] == "function_call":
            calls.append(
                Call(item["call_id"], item["name"], item["arguments"], item["status"] == "completed")
            )
        else:
            texts[item["type"]] += "".join(part["text"] for part in item["content"])
    counts = response["usage"]
    usage = Usage(
        prompt_tokens=counts["input_tokens"],
        completion_tokens=counts["output_tokens"],
        reasoning_tokens=counts["output_tokens_details"]["reasoning_tokens"],
        cached_tokens=counts["input_tokens_details"]["cached_tokens"],
    )
    was_cut_off = response["status"] == "incomplete"
    return Reply(
        reasoning=texts["reasoning"],
        content=texts["message"],
        tool_calls=calls,
        finish_reason="length" if was_cut_off else "stop",
        usage=usage,
        id=response["id"],
    )


async def _expect_chained_step(
    session: CheckSession, messages: list[Json], turn: AuditedTurn, file: _File | None
) -> None:
    """A response has no ids. So a wrong one is asked for again over the WebSocket, and judged there."""
    try:
        _expect_step(session.markers, turn, file)
    except ModelMistake as mistake:
        replay = await session.ask(messages, tools=TOOLS)
        if _written(replay.reply) != _written(turn.reply):
            raise Unclear(f"{mistake}; resent whole, it gave {quoted(_written(replay.reply))}") from None
        _expect_step(session.markers, replay, file)
        raise


def _written(reply: Reply) -> str:
    return reply.content + describe(reply.tool_calls)


async def _check_reuse(
    session: CheckSession, previous_messages: list[Json], previous: AuditedTurn, turn: AuditedTurn
) -> None:
    """A chained prompt must be the earlier prompt, the generated ids, and what the template adds next."""
    markers = session.markers
    if markers.format.grammar.call_stands_alone:
        return  # these models may end a call with another stop token than the template's, and ids can't stand
    history = await session.tokenize(previous_messages, tools=TOOLS, add_generation_prompt=False)
    history_length = shared_length(history, previous.prompt)
    if shared_length(history, turn.prompt) < history_length:
        return  # the template rewrites history, so the server must render it afresh

    after_history = turn.prompt[history_length:]
    stops = [index for index, id in enumerate(after_history) if id in markers.stop_ids]
    if not stops:
        return
    added_tokens = len(after_history) - (stops[0] + 1)
    earlier_tokens = previous.reply.usage.prompt_tokens + previous.reply.usage.completion_tokens
    usage = turn.reply.usage
    if usage.prompt_tokens != earlier_tokens + added_tokens:
        raise OurFault(
            f"the earlier ids were not reused: the prompt has {usage.prompt_tokens} tokens,"
            f" not {earlier_tokens} earlier and {added_tokens} new ones"
        )
    has_cache = session.target.keeps_cache and usage.cached_tokens > 0
    if has_cache and usage.cached_tokens < earlier_tokens - _PAGE_TOKENS:
        raise OurFault(f"only {usage.cached_tokens} of the {earlier_tokens} earlier ids came from the cache")
