"""Qwen3.5 and later, and Qwen3-Coder. Only the outer pair are tokens; the tags inside are ordinary text.

⟦<tool_call>⟧ <function=NAME> <parameter=KEY>\\nVALUE\\n</parameter> … </function> ⟦</tool_call>⟧
"""

import re
from collections.abc import Iterator, Sequence

from streamsvc.chat.formats import qwen3
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.syntaxes.untyped import UntypedArguments, write_value
from streamsvc.chat.formats.syntaxes.untyped_grammar import arguments_rule
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.schema_types import declared_keys
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import END_OF_TURN, THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner

_TAG_NAME = re.compile(r"[^>\n]*")
_VALUE_TEXT = re.compile(r"[^<]*+(?:<(?=[^/])[^<]*+)*+")  # stops at what may be `</`
_ANY_KEY_RULE = Rule(r"/[^>\n]{1,200}/")


def _read_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    name = yield from _read_tag(scanner, "<function=")
    if name is None or not call.begin(name):
        return
    arguments = UntypedArguments(call, strips_final_newline=True)
    irregular_keys = [key for key in declared_keys(call.parameters) if not _TAG_NAME.fullmatch(key)]
    while True:
        key = yield from _read_tag(scanner, "<parameter=", irregular_keys)
        if key is None:
            break
        arguments.begin_member(key)
        if (yield from scanner.peek()) == "\n":
            scanner.advance()
        if not (yield from arguments.read_value(scanner, _VALUE_TEXT, _accept_value_end)):
            return
    if (yield from scanner.accept("</function>")) or (yield from scanner.peek_past_space()) == TOOL_CALL_END:
        arguments.end()


def _read_tag(scanner: Scanner, opening: str, irregular_names: Sequence[str] = ()) -> Reader[str | None]:
    """Read a tag such as `<function=NAME>`, and return the name. If there is none, consume nothing.

    `irregular_names` contain a character that would end the tag, so each is tried whole first.
    """
    for name in sorted(irregular_names, key=len, reverse=True):
        if (yield from scanner.accept(f"{opening}{name}>")):
            return name
    start = scanner.tell()
    if (yield from scanner.accept(opening)):
        name, following = yield from scanner.read_word(_TAG_NAME)
        if following == ">":
            scanner.advance()
            return name
    scanner.seek(start)
    return None


def _accept_value_end(scanner: Scanner) -> Reader[bool]:
    """A value may contain `</parameter>`, so that ends it only before a parameter or the function's end."""
    parameter_closed = yield from scanner.accept("</parameter>")
    value_end = scanner.tell()
    function_closed = yield from scanner.accept("</function>")
    following = yield from scanner.peek_past_space()
    if following == TOOL_CALL_END:  # the real closer makes up for one missing tag
        is_end = parameter_closed or function_closed
    elif not parameter_closed:
        is_end = False
    elif function_closed:
        call_is_over = following is END_OF_TURN or following == TOOL_CALL
        is_end = call_is_over or (yield from scanner.accept("<function="))
    else:
        is_end = yield from scanner.accept("<parameter=")
    scanner.seek(value_end)
    return is_end


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    def parameter_rule(key: str | None, value: Rule) -> Rule:
        tag = lark.terminal("<parameter=", _ANY_KEY_RULE if key is None else key, ">\n")
        return lark.sequence(tag, value)

    arguments = arguments_rule(lark, tool, parameter_rule, value_terminator="\n</parameter>\n")
    function_tag = f"\n<function={tool.unquoted_name}>\n"
    return lark.sequence(TOOL_CALL, function_tag, arguments, "</function>\n", TOOL_CALL_END)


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
    markers=(TOOL_CALL, TOOL_CALL_END),
    optional=(THINK, THINK_END),
    stop_tokens=qwen3.STOP_TOKENS,
    reasoning_padding=qwen3.REASONING_PADDING,
    call=_read_call,
    bare_call="<function=",
    grammar=GrammarSyntax(call=_call_rule),
    write_calls=_write_calls,
)
