"""For the formats whose arguments are JSON already. Readers find where it ends, and alter nothing."""

import json
import re
from json.encoder import encode_basestring

from streamsvc.chat.formats.interface import PastCall
from streamsvc.chat.grammar.lark import Rule, Rules, Tool
from streamsvc.chat.grammar.schema_types import allowed_types
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.scanner import SPACE, Marker, Reads, Sink, Tape, is_closer
from streamsvc.protocol.text import well_formed

_IN_STRING = re.compile(r'[^"\\]*+(?:\\.[^"\\]*+)*+', re.DOTALL)
_IN_CONTAINER = re.compile(r'[^"{}\[\]]*')
_SCALAR = re.compile(r"[\w.+-]*")

_ARGUMENT_KEYS = ("arguments", "parameters")
_BOOKKEEPING_KEYS = ("type", "id")


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


def string(tape: Tape, call: Call, sink: Sink) -> Reads[bool]:
    """Copy the string that the tape is at, quotes and all. False if the call ends inside it."""
    tape.skip()
    sink('"')
    while True:
        item = yield from tape.take(_IN_STRING, sink)
        if isinstance(item, Marker):
            if not call.absorbs(item):
                return False
            tape.skip()
            sink(escape(item.spelling))
            continue
        tape.skip()
        sink(item)
        if item == '"':
            return True
        if isinstance(escaped := (yield from tape.peek()), str):  # a backslash ended its piece
            tape.skip()
            sink(escaped)


def container(tape: Tape, call: Call, sink: Sink) -> Reads[str]:
    """Copy the object or array that the tape is at, but return its last bracket ("" if it never closes)."""
    depth = 0
    while isinstance(item := (yield from tape.take(_IN_CONTAINER, sink)), str):
        if item == '"':
            if not (yield from string(tape, call, sink)):
                break
            continue
        tape.skip()
        depth += 1 if item in "{[" else -1
        if not depth:
            return item
        sink(item)
    return ""


def body(tape: Tape, call: Call) -> Reads[None]:
    """Arguments that stand alone, after a header that has named the call."""
    item = yield from tape.take(SPACE)
    if item == "{":
        call.write_last((yield from container(tape, call, call.write)))
    elif isinstance(item, str):  # not JSON: the client gets it, and no `tool_end`
        yield from tape.take(None, call.write)
    else:
        call.write_last("{}")


def envelope(tape: Tape, call: Call) -> Reads[None]:
    """`{"name": …, "arguments": {…}}`, in either order. Arguments that stray beside the name count too."""
    if not (yield from tape.accept("{")):
        return
    strays: dict[str, str] = {}
    has_arguments = False
    while (yield from tape.take(SPACE)) == '"':
        key = _decode((yield from _value(tape, call)))
        if key is None or not (yield from tape.accept(":")):
            return
        if key == "name" and call.name is None:
            name = _decode((yield from _value(tape, call))) if (yield from tape.upcoming()) == '"' else None
            if name is None or not call.begin(name):
                return
        elif key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            yield from _arguments(tape, call)
        elif key in _BOOKKEEPING_KEYS or call.name is not None:
            strays[key] = yield from _value(tape, call)
        else:  # some other JSON, which must not be held back
            return
        yield from tape.accept(",")
    closed = (yield from tape.accept("}")) or is_closer((yield from tape.upcoming()))
    if closed and not has_arguments:
        call.write_last("{}")
    for key in _BOOKKEEPING_KEYS:
        if has_arguments or not allowed_types(call.parameters, key):
            strays.pop(key, None)
    call.add_members([f'"{escape(key)}": {value}' for key, value in strays.items()])


def envelope_rule(rules: Rules, tool: Tool, arguments_key: str) -> Rule:
    members = {"name": {"const": tool.name}, arguments_key: tool.parameters}
    schema = {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
    return rules.json(schema, tool.parameters, strict=tool.strict)


def write_envelope(call: PastCall, arguments_key: str) -> str:
    return f'{{"name": "{escape(call.name)}", "{arguments_key}": {call.arguments_json}}}'


def body_rule(rules: Rules, tool: Tool) -> Rule:
    return rules.json(tool.parameters, tool.parameters, strict=tool.strict)


def _arguments(tape: Tape, call: Call) -> Reads[None]:
    if (yield from tape.take(SPACE)) == "{":
        call.write_last((yield from container(tape, call, call.write)))
        return
    value = yield from _value(tape, call)
    unquoted = _decode(value)  # some models encode their arguments twice
    call.write_last("{}" if value in ("null", '""') else unquoted or value)


def _value(tape: Tape, call: Call) -> Reads[str]:
    parts: list[str] = []
    match (yield from tape.take(SPACE)):
        case '"':
            yield from string(tape, call, parts.append)
        case "{" | "[":
            parts.append((yield from container(tape, call, parts.append)))
        case _:
            yield from tape.take(_SCALAR, parts.append)
    return "".join(parts)


def _decode(literal: str) -> str | None:
    try:
        return well_formed(json.loads(literal)) if literal.startswith('"') else None
    except ValueError:
        return None
