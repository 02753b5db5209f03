"""Takes a JSON schema apart, for the syntaxes whose arguments are not JSON.

llguidance has already checked the schema, and that the branches of each `oneOf` exclude each other.
"""

import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Unenforceable
from streamsvc.chat.grammar.schema_types import TYPE_NAMES, listed, referred
from streamsvc.protocol.request import Json

_MOST_SHAPES = 1000
_LONGEST_EXACT = 64  # llguidance can't exclude a text from strings with a much greater bound
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_OBJECTS = ("patternProperties", "minProperties", "maxProperties")  # which `members` can't honour
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", *_OF_OBJECTS),
}

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE, _CLOCK = rf"([1-9]\d\d\d-{_DAY}|{_LEAP_YEAR}-02-29)", r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL, _OCTET = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?", r"(25[0-5]|(2[0-4]|1\d|[1-9])?\d)"
_HEX, _SPAN = r"[\da-fA-F]", r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_STRING_FORMATS = {  # each matches valid strings alone, though not every valid one
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN}|\d+W)",
    "email": rf"[a-zA-Z\d_%+'-]+(\.[a-zA-Z\d_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|(({_HEX}{{1,4}}:){{1,4}}|:)((:{_HEX}{{1,4}}){{1,3}}|:)",
    "uri": rf"[a-z][a-z\d+.-]*:([a-zA-Z\d._~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})+(#[a-zA-Z\d._~/?=&:-]*)?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_ANYTHING = "/(?s:.*)/"


class Member(NamedTuple):
    key: str | None  # None stands for any number of members, with any keys
    schema: Any
    required: bool


def shapes(schema: Any, root: Json) -> list[Json]:
    """The schema as a union of schemas that have one `type` each, and no reference or combination."""
    if not isinstance(schema, dict):
        return shapes({}, root) if schema else []
    found = [_of_type(schema, name) for name in listed(schema.get("type")) or _KEYWORDS.keys() - {"integer"}]
    unions = [[part] for part in schema.get("allOf", ())]
    unions += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
    if "$ref" in schema:
        if (target := referred(schema, root)) is None:
            raise Unenforceable(f"the reference {schema['$ref']!r} leads nowhere")
        unions.append([target])
    for union in unions:
        options = [shape for option in union for shape in shapes(option, root)]
        found = [both for one in found for other in options if (both := _intersection(one, other))]
        if len(found) > _MOST_SHAPES:
            raise Unenforceable(f"it has more than {_MOST_SHAPES} alternatives")
    return sorted((shape for shape in found if shape.get("enum") != []), key=lambda shape: shape["type"])


def members(shape: Json) -> list[Member]:
    """An object's. Other keys are offered only if it declares none."""
    for keyword in _OF_OBJECTS:
        if keyword in shape:
            raise Unenforceable(f"`{keyword}` can't be enforced in this model's syntax")
    required, other = shape.get("required", ()), shape.get("additionalProperties", True)
    declared = shape.get("properties", {})
    declared = declared | {key: other for key in required if key not in declared}
    wanted = [Member(key, schema, key in required) for key, schema in declared.items()]
    return [m for m in wanted or [Member(None, other, False)] if m.required or m.schema is not False]


def raw_string(rules: LarkBuilder, shape: Json, *, strict: bool, ending: str = "") -> Rule:
    """A string with no quotes or escapes, and then `ending`, whose text the string can't have."""
    conditions = [f"/(?s:.){{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}}/"]
    if "enum" in shape:
        conditions.append(rules.any(shape["enum"]))
    if (pattern := shape.get("pattern")) is not None:  # it is searched for, unless it has anchors
        before = "" if re.search(r"(?<![\[\\])\^", pattern) else _ANYTHING
        after = "" if re.search(r"(?<!\\)\$(?![^\[]*\])", pattern) else _ANYTHING
        conditions.append(f"({before} /{regex_to_lark(pattern, 'dw') or '()'}/ {after})")
    if known := _STRING_FORMATS.get(shape.get("format", "")):
        conditions.append(f"/{regex_to_lark(known, 'd')}/")
    elif strict and "format" in shape:
        raise Unenforceable(f"the format {shape['format']!r} can't be enforced in this model's syntax")
    if ending and shape.get("maxLength", 0) > _LONGEST_EXACT:
        if least := shape.get("minLength"):  # an ending that came too soon would be taken for text
            conditions.append(f"~(/(?s:.){{0,{least - 1}}}/ {rules.all(ending[:3])} {_ANYTHING})")
        return rules.until(Rule(f"({' & '.join(conditions)})"), ending)
    if ending:
        conditions.append(f"~({_ANYTHING} {rules.all(ending.strip())} {_ANYTHING})")
    return rules.terminal(Rule(f"({' & '.join(conditions)})"), ending)


def _of_type(schema: Json, name: str) -> Json:
    shape = {"type": name} | {keyword: schema[keyword] for keyword in _KEYWORDS[name] if keyword in schema}
    if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
        names = ("integer", "number") if name == "number" else (name,)
        shape["enum"] = [value for value in values if TYPE_NAMES[type(value)] in names]
        if name == "number" and all(isinstance(value, int) for value in shape["enum"]):
            shape["type"] = "integer"
    return shape


def _intersection(one: Json, other: Json) -> Json | None:
    if {one["type"], other["type"]} == {"integer", "number"}:
        one, other = _of_type(one, "integer"), _of_type(other, "integer")
    if one["type"] != other["type"]:
        return None
    both = one | other
    for keyword in (keyword for keyword in one.keys() & other if one[keyword] != other[keyword]):
        first, second = one[keyword], other[keyword]
        if keyword == "enum":
            both[keyword] = [value for value in first if value in second]
        elif keyword == "required":
            both[keyword] = first + second
        elif keyword == "properties" and "additionalProperties" not in both:
            both[keyword] = (
                first | second | {k: {"allOf": [first[k], second[k]]} for k in first if k in second}
            )
        else:
            raise Unenforceable(f"two values of `{keyword}` can't be combined in this model's syntax")
    return both
