"""DeepSeek V3.1: `⟦calls begin⟧ (⟦call begin⟧NAME⟦sep⟧{…}⟦call end⟧)… ⟦calls end⟧`.

V3 and R1 write `function⟦sep⟧NAME` and fence the JSON.
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import STOP, THINK, THINK_END, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner

_CALLS, _CALLS_END = (
    Marker("<｜tool▁calls▁begin｜>", Role.CALL),
    Marker("<｜tool▁calls▁end｜>", Role.CALLS_END),
)
_CALL, _CALL_END = Marker("<｜tool▁call▁begin｜>", Role.CALL), Marker("<｜tool▁call▁end｜>", Role.CALL_END)
_SEPARATOR = Marker("<｜tool▁sep｜>", Role.PART)
_WORD = re.compile(r"\S*")


def _call(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    yield from scanner.accept(_CALL)
    yield from scanner.take(SPACE)
    name, _ = yield from scanner.word(_WORD)
    if not (yield from scanner.accept(_SEPARATOR)):
        return
    if fenced := name == "function" and (yield from scanner.upcoming()) != "{":
        name, _ = yield from scanner.word(_WORD)
        if not (yield from scanner.accept("```json")):
            return
    if call.begin(name) and (yield from scanner.upcoming()) is not STOP:
        yield from json_text.body(scanner, call)
        if fenced:
            yield from scanner.accept("```")


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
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
    grammar=GrammarSyntax(_call_rule, around_calls=((_CALLS,), (_CALLS_END,))),
    bare_call_first=True,
)
