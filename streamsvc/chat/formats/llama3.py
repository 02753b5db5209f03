"""Llama 3: an answer that opens with `{"name": …, "parameters": {…}}`.

Its built-in tools are called as `⟦<|python_tag|>⟧NAME.call(KEY="VALUE")`.
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.untyped import Arguments
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import STOP, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner

_PYTHON_TAG = Marker("<|python_tag|>", Role.CALL)
_NAME, _IN_VALUE = re.compile(r"[\w.]*"), re.compile(r'[^"]*')


def _call(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    tagged = scanner.previous() == _PYTHON_TAG
    if (yield from scanner.take(SPACE)) == "{":
        yield from json_text.envelope(scanner, call)
        yield from scanner.accept(";")  # between calls
    elif tagged:
        yield from _built_in(scanner, call)


def _built_in(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    name, following = yield from scanner.word(_NAME)
    if following != "(" or not name.endswith(".call") or not call.begin(name.removesuffix(".call")):
        return
    scanner.skip()
    arguments = Arguments(call)
    while key := (yield from _key(scanner)):
        arguments.key(key)
        if not (yield from arguments.value(scanner, _IN_VALUE, _value_closer)):
            return
    if (yield from scanner.accept(")")):
        arguments.end()


def _key(scanner: Scanner) -> Reads[str | None]:
    start = scanner.tell()
    yield from scanner.accept(",")
    yield from scanner.take(SPACE)
    key, _ = yield from scanner.word(_NAME)
    if key and (yield from scanner.accept('="')):
        return key
    scanner.seek(start)
    return None


def _value_closer(scanner: Scanner) -> Reads[bool]:
    """Quotes in a value are not escaped, so one counts only before the next key or the call's end."""
    if not (yield from scanner.accept('"')):
        return False
    end = scanner.tell()
    if (yield from scanner.accept(")")):
        counts = (yield from scanner.upcoming()) is STOP
    else:
        counts = (yield from scanner.peek()) == "," and (yield from _key(scanner)) is not None
    scanner.seek(end)
    return counts


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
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
    grammar=GrammarSyntax(_call_rule, call_stands_alone=True),
    bare_call_first=True,
    unmarked_calls=True,
)
