"""GLM-4.7 and 5.

⟦<tool_call>⟧NAME⟦<arg_key>⟧KEY⟦</arg_key>⟧⟦<arg_value>⟧VALUE⟦</arg_value>⟧…⟦</tool_call>⟧
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.untyped import Arguments, write_value
from streamsvc.chat.formats.untyped_rules import arguments_rule
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner

_KEY, _KEY_END = Marker("<arg_key>", Role.PART), Marker("</arg_key>", Role.PART)
_VALUE, _VALUE_END = Marker("<arg_value>", Role.PART), Marker("</arg_value>", Role.PART)
_WORD, _ANY = re.compile(r"\S*"), re.compile(r".*", re.DOTALL)


def _call(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    yield from scanner.take(SPACE)
    name, _ = yield from scanner.word(_WORD)
    if (yield from scanner.upcoming()) not in (_KEY, TOOL_CALL_END) or not call.begin(name):
        return
    arguments = Arguments(call)
    while (yield from scanner.accept(_KEY)):
        key, _ = yield from scanner.word(_ANY)
        if scanner.cut:
            return
        arguments.key(key)
        yield from scanner.accept(_KEY_END)
        yield from scanner.accept(_VALUE)
        if not (yield from arguments.value(scanner, None, _value_closer)):
            return
    if isinstance((yield from scanner.upcoming()), Marker):  # after stray text, more arguments may be meant
        arguments.end()


def _value_closer(scanner: Scanner) -> Reads[bool]:
    """Where the closer is missing, a whole next key ends the value."""
    if (yield from scanner.accept(_VALUE_END)):
        return True
    start = scanner.tell()
    if not (yield from scanner.accept(_KEY)):
        return False
    yield from scanner.word(_ANY)
    whole = (yield from scanner.accept(_KEY_END)) and (yield from scanner.accept(_VALUE))
    scanner.seek(start)
    return whole


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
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
    grammar=GrammarSyntax(_call_rule),
    bare_call_first=True,
)
