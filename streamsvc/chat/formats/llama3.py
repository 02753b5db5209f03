"""Llama 3: a call is an answer that opens with `{"name": …, "parameters": {…}}`.

Its built-in tools are called as `⟦<|python_tag|>⟧NAME.call(KEY="VALUE")`.
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.syntaxes import json_calls
from streamsvc.chat.formats.syntaxes.untyped import UntypedArguments
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import END_OF_TURN, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner

_PYTHON_TAG = Marker("<|python_tag|>", Role.CALL)

_NAME = re.compile(r"[\w.]*")
_VALUE_TEXT = re.compile(r'[^"]*')


def _read_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    is_tagged = scanner.previous_piece() == _PYTHON_TAG
    if (yield from scanner.skip_space()) == "{":
        yield from json_calls.read_envelope(scanner, call)
        yield from scanner.accept(";")  # it separates calls
    elif is_tagged:
        yield from _read_built_in_call(scanner, call)


def _read_built_in_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    name, following = yield from scanner.read_word(_NAME)
    if following != "(" or not name.endswith(".call") or not call.begin(name.removesuffix(".call")):
        return
    scanner.advance()
    arguments = UntypedArguments(call)
    while key := (yield from _read_key(scanner)):
        arguments.begin_member(key)
        if not (yield from arguments.read_value(scanner, _VALUE_TEXT, _accept_value_end)):
            return
    if (yield from scanner.accept(")")):
        arguments.end()


def _read_key(scanner: Scanner) -> Reader[str | None]:
    """Read `KEY="` and any comma before it, and return the key. If there is none, consume nothing."""
    start = scanner.tell()
    yield from scanner.accept(",")
    yield from scanner.skip_space()
    key, _ = yield from scanner.read_word(_NAME)
    if key and (yield from scanner.accept('="')):
        return key
    scanner.seek(start)
    return None


def _accept_value_end(scanner: Scanner) -> Reader[bool]:
    """Quotes in a value are not escaped, so a quote ends it only before the next key or the call's end."""
    if not (yield from scanner.accept('"')):
        return False
    value_end = scanner.tell()
    if (yield from scanner.accept(")")):
        is_end = (yield from scanner.peek_past_space()) is END_OF_TURN
    else:
        is_end = (yield from scanner.peek()) == "," and (yield from _accept_keyword(scanner))
    scanner.seek(value_end)
    return is_end


def _accept_keyword(scanner: Scanner) -> Reader[bool]:
    """Consume `, KEY=`. Its value may lack quotes, which leaves the call incomplete."""
    yield from scanner.accept(",")
    yield from scanner.skip_space()
    key, following = yield from scanner.read_word(_NAME)
    return bool(key) and following == "="


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    return lark.sequence(lark.optional(_PYTHON_TAG), json_calls.envelope_rule(lark, tool, "parameters"))


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    if text:  # without the tag, JSON is a call only at the start of an answer
        yield from (text, _PYTHON_TAG)
    yield "; ".join(json_calls.write_envelope(call, "parameters") for call in calls)


FORMAT = Format(
    "llama3",
    markers=(_PYTHON_TAG,),
    stop_tokens=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
    call=_read_call,
    bare_call_at_start=True,
    unmarked_calls=True,
    grammar=GrammarSyntax(call=_call_rule, call_stands_alone=True),
    write_calls=_write_calls,
)
