"""For the formats whose arguments are JSON already. Readers find where it ends, and alter nothing."""

import json
import re
from json.encoder import encode_basestring

from streamsvc.chat.formats.interface import PastCall
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.schema_types import allowed_types
from streamsvc.chat.markers import Marker
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner, Sink, is_closer
from streamsvc.protocol.text import well_formed

_IN_STRING = re.compile(r'[^"\\]*+(?:\\.[^"\\]*+)*+', re.DOTALL)
_IN_CONTAINER = re.compile(r'[^"{}\[\]]*')
_SCALAR = re.compile(r"[\w.+-]*")

_ARGUMENT_KEYS = ("arguments", "parameters")
_BOOKKEEPING_KEYS = ("type", "id")


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


def string(scanner: Scanner, call: CallBuilder, sink: Sink) -> Reads[bool]:
    """Copy the string that the scanner is at, quotes and all. False if the call ends inside it."""
    scanner.skip()
    sink('"')
    while True:
        item = yield from scanner.take(_IN_STRING, sink)
        if isinstance(item, Marker):
            if not call.absorbs(item):
                return False
            scanner.skip()
            sink(escape(item.spelling))
            continue
        scanner.skip()
        sink(item)
        if item == '"':
            return True
        if isinstance(escaped := (yield from scanner.peek()), str):  # a backslash ended its piece
            scanner.skip()
            sink(escaped)


def container(scanner: Scanner, call: CallBuilder, sink: Sink) -> Reads[str]:
    """Copy the object or array that comes next, but return its last bracket ("" if it never closes)."""
    depth = 0
    while isinstance(item := (yield from scanner.take(_IN_CONTAINER, sink)), str):
        if item == '"':
            if not (yield from string(scanner, call, sink)):
                break
            continue
        scanner.skip()
        depth += 1 if item in "{[" else -1
        if not depth:
            return item
        sink(item)
    return ""


def body(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    """Arguments that stand alone, after a header that has named the call."""
    item = yield from scanner.take(SPACE)
    if item == "{":
        call.write_last((yield from container(scanner, call, call.write)))
    elif isinstance(item, str):  # not JSON: the client gets it, and no `tool_end`
        yield from scanner.take(None, call.write)
    else:
        call.write_last("{}")


def envelope(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    """`{"name": …, "arguments": {…}}`, in either order. Arguments that stray beside the name count too."""
    if not (yield from scanner.accept("{")):
        return
    strays: dict[str, str] = {}
    has_arguments = False
    while (yield from scanner.take(SPACE)) == '"':
        key = _decode((yield from _value(scanner, call)))
        if key is None or not (yield from scanner.accept(":")):
            return
        if key == "name" and call.name is None:
            name = (
                _decode((yield from _value(scanner, call)))
                if (yield from scanner.upcoming()) == '"'
                else None
            )
            if name is None or not call.begin(name):
                return
        elif key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            yield from _arguments(scanner, call)
        elif key in _BOOKKEEPING_KEYS or call.name is not None:
            strays[key] = yield from _value(scanner, call)
        else:  # some other JSON, which must not be held back
            return
        yield from scanner.accept(",")
    closed = (yield from scanner.accept("}")) or is_closer((yield from scanner.upcoming()))
    if closed and not has_arguments:
        call.write_last("{}")
    for key in _BOOKKEEPING_KEYS:
        if has_arguments or not allowed_types(call.parameters, key):
            strays.pop(key, None)
    call.add_members([f'"{escape(key)}": {value}' for key, value in strays.items()])


def envelope_rule(rules: LarkBuilder, tool: Tool, arguments_key: str) -> Rule:
    members = {"name": {"const": tool.name}, arguments_key: tool.parameters}
    schema = {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
    return rules.json(schema, tool.parameters, strict=tool.strict)


def write_envelope(call: PastCall, arguments_key: str) -> str:
    return f'{{"name": "{escape(call.name)}", "{arguments_key}": {call.arguments_json}}}'


def body_rule(rules: LarkBuilder, tool: Tool) -> Rule:
    return rules.json(tool.parameters, tool.parameters, strict=tool.strict)


def _arguments(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    if (yield from scanner.take(SPACE)) == "{":
        call.write_last((yield from container(scanner, call, call.write)))
        return
    value = yield from _value(scanner, call)
    unquoted = _decode(value)  # some models encode their arguments twice
    call.write_last("{}" if value in ("null", '""') else unquoted or value)


def _value(scanner: Scanner, call: CallBuilder) -> Reads[str]:
    parts: list[str] = []
    match (yield from scanner.take(SPACE)):
        case '"':
            yield from string(scanner, call, parts.append)
        case "{" | "[":
            parts.append((yield from container(scanner, call, parts.append)))
        case _:
            yield from scanner.take(_SCALAR, parts.append)
    return "".join(parts)


def _decode(literal: str) -> str | None:
    try:
        return well_formed(json.loads(literal)) if literal.startswith('"') else None
    except ValueError:
        return None
