"""Gemma 4: `⟦<|tool_call>⟧call:NAME{key:⟦<|"|>⟧text⟦<|"|>⟧,other:[1,{a:true}]}⟦<tool_call|>⟧`.

That is JSON with bare keys and a token for its quote, so it is transcribed as it comes.
"""

import json
import re
from collections.abc import Iterator

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.gemma4_rules import Values
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.json_text import escape
from streamsvc.chat.formats.untyped import as_json, text_until
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner, is_closer

_CALL, _CALL_END = Marker("<|tool_call>", Role.CALL), Marker("<tool_call|>", Role.CALL_END)
_QUOTE = Marker('<|"|>', Role.PART)
_NAME, _KEY = re.compile(r"[^{\n]*"), re.compile(r"[^:{}\]]*")
_GAP, _BARE_VALUE, _ANY = re.compile(r"[\s,]*"), re.compile(r"[^,}\]]*"), re.compile(r".*", re.DOTALL)
_BARE_KEY = re.compile(r"[\w.$@-]+")
_CLOSERS = {"{": "}", "[": "]"}


def _call(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    if not (yield from scanner.accept("call:")):
        return
    name, following = yield from scanner.word(_NAME)
    closed = is_closer(following)
    if (following == "{" or closed) and call.begin(name.strip()):
        if closed:
            call.write_last("{}")
        else:
            yield from _arguments(scanner, call)


def _arguments(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    """Each round consumes a bracket or a member, or returns. A stack, since nesting has no bound."""
    scanner.skip()
    call.write("{")
    open_brackets, separator = ["}"], ""
    while True:
        item = yield from scanner.take(_GAP)
        if item in ("}", "]"):
            scanner.skip()
            if len(open_brackets) == 1:
                return call.write_last("}")
            call.write(open_brackets.pop())
            separator = ", "
            continue
        if isinstance(item, Marker) and item != _QUOTE:
            return None
        call.write(separator)
        if open_brackets[-1] == "}" and not (yield from _key(scanner, call)):
            return None
        item = yield from scanner.take(SPACE)
        if isinstance(item, str) and item in _CLOSERS:
            scanner.skip()
            call.write(item)
            open_brackets.append(_CLOSERS[item])
            separator = ""
        elif (yield from _string(scanner, call) if item in (_QUOTE, '"') else _bare_value(scanner, call)):
            separator = ", "
        else:
            return None


def _key(scanner: Scanner, call: CallBuilder) -> Reads[bool]:
    if (yield from scanner.peek()) in (_QUOTE, '"'):
        if not (yield from _string(scanner, call)):
            return False
    else:
        key, _ = yield from scanner.word(_KEY)
        if scanner.cut:
            return False
        call.write(f'"{escape(key.strip())}"')
    if has_value := (yield from scanner.accept(":")):
        call.write(": ")
    return has_value


def _string(scanner: Scanner, call: CallBuilder) -> Reads[bool]:
    if (yield from scanner.accept(_QUOTE)):
        return (yield from _rest_of_string(scanner, call))
    return (yield from json_text.string(scanner, call, call.write))


def _rest_of_string(scanner: Scanner, call: CallBuilder) -> Reads[bool]:
    call.write('"')
    closed = yield from text_until(
        scanner, call, None, lambda scanner: scanner.accept(_QUOTE), lambda text: call.write(escape(text))
    )
    if closed:
        call.write('"')
    return closed


def _bare_value(scanner: Scanner, call: CallBuilder) -> Reads[bool]:
    """A number, boolean or null; or else a string that lacks its opening quote, or both."""
    start = scanner.tell()
    text, following = yield from scanner.word(_BARE_VALUE)
    literal = as_json(text) if following != _QUOTE else None
    if literal is None:
        end = scanner.tell()
        scanner.seek(start)
        longer, following = yield from scanner.word(_ANY)
        # A quote after one of these opens the next string. Any other closes this one.
        opens_next = longer != text and longer.rstrip().endswith((":", ",", "[", "{"))
        too_long_to_be_bare = isinstance(following, str)
        if too_long_to_be_bare or (following == _QUOTE and not opens_next):
            scanner.seek(start)
            return (yield from _rest_of_string(scanner, call))
        scanner.seek(end)
        text = text.strip()
    if not scanner.cut:
        call.write(literal[0] if literal else f'"{escape(text)}"')
    return not scanner.cut


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
    return rules.all(
        _CALL, f"call:{tool.bare_name}", Values(rules, tool, _QUOTE).of(tool.parameters), _CALL_END
    )


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    for call in calls:
        yield from (_CALL, f"call:{call.name}")
        yield from _write_value(call.arguments)
        yield _CALL_END


def _write_value(value: object) -> Iterator[Marker | str]:
    if isinstance(value, str):
        yield from (_QUOTE, value, _QUOTE)
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            if index:
                yield ","
            if _BARE_KEY.fullmatch(key):
                yield key
            else:
                yield from _write_value(key)
            yield ":"
            yield from _write_value(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from _write_value(item)
        yield "]"
    else:
        yield json.dumps(value)


FORMAT = Format(
    "gemma4",
    (Marker("<|channel>", Role.THINK), Marker("<channel|>", Role.THINK_END), _CALL, _CALL_END, _QUOTE),
    stops=("<eos>", "<turn|>", "<|tool_response>"),
    reasoning_padding=("thought\n", "\n", ""),
    call=_call,
    write_calls=_write_calls,
    grammar=GrammarSyntax(_call_rule),
    bare_call="call:",
)
