"""GLM-4.7 and 5.

⟦<tool_call>⟧NAME⟦<arg_key>⟧KEY⟦</arg_key>⟧⟦<arg_value>⟧VALUE⟦</arg_value>⟧…⟦</tool_call>⟧
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats.interface import (
    THINK,
    THINK_END,
    TOOL_CALL,
    TOOL_CALL_END,
    Format,
    PastCall,
    Phrasing,
)
from streamsvc.chat.formats.untyped import Arguments, write_value
from streamsvc.chat.formats.untyped_rules import arguments_rule
from streamsvc.chat.grammar.lark import Rule, Rules, Tool
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.scanner import SPACE, Marker, Reads, Role, Tape

_KEY, _KEY_END = Marker("<arg_key>", Role.PART), Marker("</arg_key>", Role.PART)
_VALUE, _VALUE_END = Marker("<arg_value>", Role.PART), Marker("</arg_value>", Role.PART)
_WORD, _ANY = re.compile(r"\S*"), re.compile(r".*", re.DOTALL)


def _call(tape: Tape, call: Call) -> Reads[None]:
    yield from tape.take(SPACE)
    name, _ = yield from tape.word(_WORD)
    if (yield from tape.upcoming()) not in (_KEY, TOOL_CALL_END) or not call.begin(name):
        return
    arguments = Arguments(call)
    while (yield from tape.accept(_KEY)):
        key, _ = yield from tape.word(_ANY)
        if tape.cut:
            return
        arguments.key(key)
        yield from tape.accept(_KEY_END)
        yield from tape.accept(_VALUE)
        if not (yield from arguments.value(tape, None, _value_closer)):
            return
    if isinstance((yield from tape.upcoming()), Marker):  # after stray text, more arguments may be meant
        arguments.end()


def _value_closer(tape: Tape) -> Reads[bool]:
    """Where the closer is missing, a whole next key ends the value."""
    if (yield from tape.accept(_VALUE_END)):
        return True
    start = tape.tell()
    if not (yield from tape.accept(_KEY)):
        return False
    yield from tape.word(_ANY)
    whole = (yield from tape.accept(_KEY_END)) and (yield from tape.accept(_VALUE))
    tape.seek(start)
    return whole


def _call_rule(rules: Rules, tool: Tool) -> Rule:
    def frame(key: str | None, value: Rule) -> Rule:
        return rules.all(
            _KEY, Rule("/.{1,200}/") if key is None else key, _KEY_END, _VALUE, value, _VALUE_END
        )

    return rules.all(TOOL_CALL, tool.bare_name, arguments_rule(rules, tool, frame), TOOL_CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    for call in calls:
        yield from (TOOL_CALL, call.name)
        for key, value in call.arguments.items():
            yield from (_KEY, key, _KEY_END, _VALUE, write_value(value), _VALUE_END)
        yield TOOL_CALL_END


FORMAT = Format(
    "glm",
    (TOOL_CALL, TOOL_CALL_END, _KEY, _KEY_END, _VALUE, _VALUE_END),
    optional=(THINK, THINK_END),
    stops=("<|endoftext|>", "<|user|>", "<|observation|>"),
    call=_call,
    write_calls=_write_calls,
    phrasing=Phrasing(_call_rule),
    bare_call_first=True,
)
