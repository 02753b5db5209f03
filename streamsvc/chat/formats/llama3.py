"""Llama 3: an answer that opens with `{"name": …, "parameters": {…}}`.

Its built-in tools are called as `⟦<|python_tag|>⟧NAME.call(KEY="VALUE")`.
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import Format, PastCall, Phrasing
from streamsvc.chat.formats.untyped import Arguments
from streamsvc.chat.grammar.lark import Rule, Rules, Tool
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.scanner import SPACE, STOP, Marker, Reads, Role, Tape

_PYTHON_TAG = Marker("<|python_tag|>", Role.CALL)
_NAME, _IN_VALUE = re.compile(r"[\w.]*"), re.compile(r'[^"]*')


def _call(tape: Tape, call: Call) -> Reads[None]:
    tagged = tape.previous() == _PYTHON_TAG
    if (yield from tape.take(SPACE)) == "{":
        yield from json_text.envelope(tape, call)
        yield from tape.accept(";")  # between calls
    elif tagged:
        yield from _built_in(tape, call)


def _built_in(tape: Tape, call: Call) -> Reads[None]:
    name, following = yield from tape.word(_NAME)
    if following != "(" or not name.endswith(".call") or not call.begin(name.removesuffix(".call")):
        return
    tape.skip()
    arguments = Arguments(call)
    while key := (yield from _key(tape)):
        arguments.key(key)
        if not (yield from arguments.value(tape, _IN_VALUE, _value_closer)):
            return
    if (yield from tape.accept(")")):
        arguments.end()


def _key(tape: Tape) -> Reads[str | None]:
    start = tape.tell()
    yield from tape.accept(",")
    yield from tape.take(SPACE)
    key, _ = yield from tape.word(_NAME)
    if key and (yield from tape.accept('="')):
        return key
    tape.seek(start)
    return None


def _value_closer(tape: Tape) -> Reads[bool]:
    """Quotes in a value are not escaped, so one counts only before the next key or the call's end."""
    if not (yield from tape.accept('"')):
        return False
    end = tape.tell()
    if (yield from tape.accept(")")):
        counts = (yield from tape.upcoming()) is STOP
    else:
        counts = (yield from tape.peek()) == "," and (yield from _key(tape)) is not None
    tape.seek(end)
    return counts


def _call_rule(rules: Rules, tool: Tool) -> Rule:
    return rules.all(rules.maybe(_PYTHON_TAG), json_text.envelope_rule(rules, tool, "parameters"))


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    if text:  # bare JSON is a call only at the start of an answer
        yield from (text, _PYTHON_TAG)
    yield "; ".join(json_text.write_envelope(call, "parameters") for call in calls)


FORMAT = Format(
    "llama3",
    (_PYTHON_TAG,),
    stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
    call=_call,
    write_calls=_write_calls,
    phrasing=Phrasing(_call_rule, call_stands_alone=True),
    bare_call_first=True,
    unmarked_calls=True,
)
