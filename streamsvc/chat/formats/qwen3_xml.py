"""Qwen3.5 and later, and Qwen3-Coder. Only the outer pair are tokens; the tags inside are ordinary text.

⟦<tool_call>⟧ <function=NAME> <parameter=KEY>\\nVALUE\\n</parameter> … </function> ⟦</tool_call>⟧
"""

import re
from collections.abc import Iterator, Sequence

from streamsvc.chat.formats import qwen3
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.untyped import Arguments, write_value
from streamsvc.chat.formats.untyped_rules import arguments_rule
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.schema_types import declared_keys
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import STOP, THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reads, Scanner

_IN_TAG = re.compile(r"[^>\n]*")
_IN_VALUE = re.compile(r"[^<]*+(?:<(?=[^/])[^<]*+)*+")  # stops at what may be `</`


def _call(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    name = yield from _tag(scanner, "<function=")
    if name is None or not call.begin(name):
        return
    arguments = Arguments(call, newline_ends_values=True)
    odd_keys = [key for key in declared_keys(call.parameters) if not _IN_TAG.fullmatch(key)]
    while (key := (yield from _tag(scanner, "<parameter=", odd_keys))) is not None:
        arguments.key(key)
        if (yield from scanner.peek()) == "\n":
            scanner.skip()
        if not (yield from arguments.value(scanner, _IN_VALUE, _value_closer)):
            return
    if (yield from scanner.accept("</function>")) or (yield from scanner.upcoming()) == TOOL_CALL_END:
        arguments.end()


def _tag(scanner: Scanner, opening: str, odd_names: Sequence[str] = ()) -> Reads[str | None]:
    """`odd_names` are known to have a character that would end the tag."""
    for name in sorted(odd_names, key=len, reverse=True):
        if (yield from scanner.accept(f"{opening}{name}>")):
            return name
    start = scanner.tell()
    if (yield from scanner.accept(opening)):
        name, following = yield from scanner.word(_IN_TAG)
        if following == ">":
            scanner.skip()
            return name
    scanner.seek(start)
    return None


def _value_closer(scanner: Scanner) -> Reads[bool]:
    """A value may hold `</parameter>`, so it counts only before the next parameter or the function's end."""
    tagged = yield from scanner.accept("</parameter>")
    end = scanner.tell()
    function_ended = yield from scanner.accept("</function>")
    following = yield from scanner.upcoming()
    if following == TOOL_CALL_END:  # the real closer makes up for one missing tag
        counts = tagged or function_ended
    elif function_ended:
        moves_on = following is STOP or following == TOOL_CALL
        counts = tagged and (moves_on or (yield from scanner.accept("<function=")))
    else:
        counts = tagged and (yield from scanner.accept("<parameter="))
    scanner.seek(end)
    return counts


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
    def frame(key: str | None, value: Rule) -> Rule:
        return rules.all(
            rules.terminal("<parameter=", Rule(r"/[^>\n]{1,200}/") if key is None else key, ">\n"), value
        )

    arguments = arguments_rule(rules, tool, frame, "\n</parameter>\n")
    return rules.all(TOOL_CALL, f"\n<function={tool.bare_name}>\n", arguments, "</function>\n", TOOL_CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    separator = "\n\n" if text else ""
    for call in calls:
        yield from (separator, TOOL_CALL, f"\n<function={call.name}>\n")
        for key, value in call.arguments.items():
            yield f"<parameter={key}>\n{write_value(value)}\n</parameter>\n"
        yield from ("</function>\n", TOOL_CALL_END)
        separator = "\n"


FORMAT = Format(
    "qwen3-xml",
    (TOOL_CALL, TOOL_CALL_END),
    optional=(THINK, THINK_END),
    stops=qwen3.STOPS,
    reasoning_padding=qwen3.PADDING,
    call=_call,
    write_calls=_write_calls,
    grammar=GrammarSyntax(_call_rule),
    bare_call="<function=",
)
