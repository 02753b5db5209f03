"""DeepSeek V3.1: `⟦calls begin⟧ (⟦call begin⟧NAME⟦sep⟧{…}⟦call end⟧)… ⟦calls end⟧`.

V3 and R1 write `function⟦sep⟧NAME` and fence the JSON.
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import THINK, THINK_END, Format, PastCall, Phrasing
from streamsvc.chat.grammar.lark import Rule, Rules, Tool
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.scanner import SPACE, STOP, Marker, Reads, Role, Tape

_CALLS, _CALLS_END = (
    Marker("<｜tool▁calls▁begin｜>", Role.CALL),
    Marker("<｜tool▁calls▁end｜>", Role.CALLS_END),
)
_CALL, _CALL_END = Marker("<｜tool▁call▁begin｜>", Role.CALL), Marker("<｜tool▁call▁end｜>", Role.CALL_END)
_SEPARATOR = Marker("<｜tool▁sep｜>", Role.PART)
_WORD = re.compile(r"\S*")


def _call(tape: Tape, call: Call) -> Reads[None]:
    yield from tape.accept(_CALL)
    yield from tape.take(SPACE)
    name, _ = yield from tape.word(_WORD)
    if not (yield from tape.accept(_SEPARATOR)):
        return
    if fenced := name == "function" and (yield from tape.upcoming()) != "{":
        name, _ = yield from tape.word(_WORD)
        if not (yield from tape.accept("```json")):
            return
    if call.begin(name) and (yield from tape.upcoming()) is not STOP:
        yield from json_text.body(tape, call)
        if fenced:
            yield from tape.accept("```")


def _call_rule(rules: Rules, tool: Tool) -> Rule:
    name, body = tool.bare_name, json_text.body_rule(rules, tool)
    fenced = rules.all("function", _SEPARATOR, f"{name}\n```json\n", body, "\n```")
    return rules.all(_CALL, rules.any([rules.all(name, _SEPARATOR, body), fenced]), _CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield from (text, _CALLS)
    for call in calls:
        yield from (_CALL, call.name, _SEPARATOR, call.arguments_json, _CALL_END)
    yield _CALLS_END


FORMAT = Format(
    "deepseek",
    (_CALLS, _CALLS_END, _CALL, _CALL_END, _SEPARATOR),
    optional=(THINK, THINK_END),
    stops=("<｜end▁of▁sentence｜>",),
    call=_call,
    write_calls=_write_calls,
    phrasing=Phrasing(_call_rule, around_calls=((_CALLS,), (_CALLS_END,))),
    bare_call_first=True,
)
