"""Writes JSON for the formats that spell `"2"` and `2` alike. The tool's schema says which is meant."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from streamsvc.chat.call import Call
from streamsvc.chat.formats.json_text import escape
from streamsvc.chat.tape import Marker, Reads, Sink, Tape
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import load_json

_TWINS = {"True": "true", "False": "false", "None": "null"}  # some templates teach Python's spelling
_TWIN_OUTSIDE_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\b(True|False|None)\b', re.DOTALL)
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {str: "string", list: "array", dict: "object"}
_NULLS = ("null", "None")


def as_json(text: str) -> tuple[str, str] | None:
    """The JSON spelling of a literal and the name of its type, or None if it is no literal."""
    text = _TWIN_OUTSIDE_STRINGS.sub(lambda match: _TWINS.get(match[0], match[0]), text.strip())
    try:
        value = load_json(text)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except (ValueError, RecursionError):
        return None
    if isinstance(value, float) and value.is_integer():
        return text, "integer"
    return text, _TYPE_NAMES[type(value)]


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """A schema and every one that it refers to or combines."""
    found: dict[int, Json] = {}
    pending = [schema]
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target: Any = root
            for step in unquote(reference).split("/")[1:]:
                target = (
                    target.get(step.replace("~1", "/").replace("~0", "~"))
                    if isinstance(target, dict)
                    else None
                )
            pending.append(target)
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(schema.get(keyword))
    return list(found.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def allowed_types(parameters: Json, key: str) -> set[str]:
    """Empty where the schema doesn't say."""
    objects = _alternatives(parameters, parameters)
    tables = [schema["properties"] for schema in objects if isinstance(schema.get("properties"), dict)]
    declared = [table[key] for table in tables if key in table]
    declared = declared or [schema.get("additionalProperties") for schema in objects]
    types: set[str] = set()
    for schema in _alternatives({"anyOf": declared}, parameters):
        values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
        types.update(str(name).lower() for name in _listed(schema.get("type")))
        if "type" not in schema:
            types.update(_TYPE_NAMES[type(value)] for value in values)
            types.update(
                name for name, sign in (("object", "properties"), ("array", "items")) if sign in schema
            )
        if schema.get("nullable") is True:
            types.add("null")
    return types | {"integer"} if "number" in types else types


class Arguments:
    """A JSON object, written a member at a time. Strings stream; other values wait to be converted."""

    def __init__(self, call: Call, *, newline_ends_values: bool = False) -> None:
        self._call, self._newline_ends_values = call, newline_ends_values
        self._newline = ""  # held back, since it is framing if the value's closer follows
        self._opening = "{"
        self._types: set[str] = set()
        self._held: list[str] | None = None  # None once the value is known to be a string

    def key(self, key: str) -> None:
        self._call.write(f'{self._opening}"{escape(key)}": ')
        self._opening = ", "
        self._types = allowed_types(self._call.tools.get(self._call.name or "", {}), key) or {"string"}
        self._held, self._newline = [], ""

    def _text(self, text: str) -> None:
        if self._newline:
            text, self._newline = "\n" + text, ""
        if self._newline_ends_values and text[-1] == "\n":
            text, self._newline = text[:-1], "\n"
        if self._held is None:
            self._call.write(escape(text))
            return
        self._held.append(text)
        if "string" in self._types and not any(null.startswith("".join(self._held)) for null in _NULLS):
            self._as_string()

    def _end_value(self) -> None:
        if self._held is not None:
            literal = as_json("".join(self._held))
            if literal and literal[1] in self._types - {"string"}:
                self._call.write(literal[0])
                return
        self._as_string()
        self._call.write('"')

    def _as_string(self) -> None:
        if self._held is not None:
            self._call.write('"' + escape("".join(self._held)))
            self._held = None

    def end(self) -> None:
        self._call.write_last("{}" if self._opening == "{" else "}")

    def value(
        self, tape: Tape, run: re.Pattern[str] | None, closer: Callable[[Tape], Reads[bool]]
    ) -> Reads[bool]:
        """Read a value and its closer, which is tried wherever `run` stops. False if the call ends first."""
        if not (yield from text_until(tape, self._call, run, closer, self._text)):
            if not tape.cut:
                self._as_string()
            return False
        self._end_value()
        return True


def text_until(
    tape: Tape, call: Call, run: re.Pattern[str] | None, closer: Callable[[Tape], Reads[bool]], sink: Sink
) -> Reads[bool]:
    while True:
        item = yield from tape.take(run, sink)
        start = tape.tell()
        if (yield from closer(tape)):
            return True
        if tape.cut:  # what is left may be half a closer, and is not the value's
            return False
        tape.seek(start)
        if isinstance(item, Marker) and not call.absorbs(item):
            return False
        tape.skip()
        sink(item if isinstance(item, str) else item.spelling)
