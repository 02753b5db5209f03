"""Takes a JSON schema apart, for the grammars of formats whose arguments are not JSON.

A variant is a schema with exactly one `type`, and no `$ref`, `allOf`, `anyOf` or `oneOf` at its top level.
A schema is the union of its variants, so a format needs only a rule for each type.

llguidance has already checked the schema, and that the branches of each `oneOf` exclude each other.
"""

from typing import Any, NamedTuple

from streamsvc.chat.grammar.lark import Unenforceable
from streamsvc.chat.grammar.schema_types import NUMERIC_KEYWORDS, TYPE_NAMES, as_list, resolve_reference
from streamsvc.protocol.request import Json

_MAX_VARIANTS = 1000
_UNSUPPORTED_OBJECT_KEYWORDS = ("patternProperties", "minProperties", "maxProperties")
_KEYWORDS_BY_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": NUMERIC_KEYWORDS,
    "number": NUMERIC_KEYWORDS,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", *_UNSUPPORTED_OBJECT_KEYWORDS),
}
_ALL_TYPES = _KEYWORDS_BY_TYPE.keys() - {"integer"}  # "number" includes the integers


class Member(NamedTuple):
    key: str | None  # None stands for any number of members, with any keys
    schema: Any
    required: bool


def variants(schema: Any, root: Json) -> list[Json]:
    """The schema's variants, sorted by type. Its references are relative to `root`."""
    if not isinstance(schema, dict):  # `true` allows anything, and `false` nothing
        return variants({}, root) if schema else []
    type_names = as_list(schema.get("type")) or _ALL_TYPES
    found = [_narrow_to_type(schema, name) for name in type_names]
    for union in _unions(schema, root):
        options = [variant for option in union for variant in variants(option, root)]
        intersections = (_intersection(variant, option) for variant in found for option in options)
        found = [variant for variant in intersections if variant is not None]
        if len(found) > _MAX_VARIANTS:
            raise Unenforceable(f"it has more than {_MAX_VARIANTS} alternatives")
    satisfiable = [variant for variant in found if variant.get("enum") != []]
    return sorted(satisfiable, key=lambda variant: variant["type"])


def object_members(variant: Json) -> list[Member]:
    """The members that an object may have. Undeclared keys are allowed only if it declares none."""
    for keyword in _UNSUPPORTED_OBJECT_KEYWORDS:
        if keyword in variant:
            raise Unenforceable(f"`{keyword}` can't be enforced in this model's syntax")
    required = dict.fromkeys(variant.get("required", ()))  # an ordered set
    additional = variant.get("additionalProperties", True)
    properties = variant.get("properties", {})
    properties = properties | {key: additional for key in required if key not in properties}
    members = [Member(key, schema, required=key in required) for key, schema in properties.items()]
    if not members:
        members = [Member(None, additional, required=False)]
    return [member for member in members if member.required or member.schema is not False]


def _unions(schema: Json, root: Json) -> list[list[Any]]:
    """The schema's combinations and reference, as lists. A value must fit one schema of each list."""
    unions = [[part] for part in schema.get("allOf", ())]
    unions += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
    if "$ref" in schema:
        target = resolve_reference(schema, root)
        if target is None:
            raise Unenforceable(f"the reference {schema['$ref']!r} leads nowhere")
        unions.append([target])
    return unions


def _narrow_to_type(schema: Json, type_name: str) -> Json:
    """The variant with only those keywords and enum values of the schema that apply to one type."""
    keywords = {keyword: schema[keyword] for keyword in _KEYWORDS_BY_TYPE[type_name] if keyword in schema}
    variant = {"type": type_name} | keywords
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is not None:
        fitting_types = ("integer", "number") if type_name == "number" else (type_name,)
        variant["enum"] = [value for value in values if TYPE_NAMES[type(value)] in fitting_types]
        if type_name == "number" and all(isinstance(value, int) for value in variant["enum"]):
            variant["type"] = "integer"
    return variant


def _intersection(one: Json, other: Json) -> Json | None:
    """The variant that allows what both do. None if their types differ."""
    if {one["type"], other["type"]} == {"integer", "number"}:
        one = _narrow_to_type(one, "integer")
        other = _narrow_to_type(other, "integer")
    if one["type"] != other["type"]:
        return None
    both = one | other
    for keyword in one.keys() & other.keys():
        first = one[keyword]
        second = other[keyword]
        if first == second:
            continue
        if keyword == "enum":
            both[keyword] = [value for value in first if value in second]
        elif keyword == "required":
            both[keyword] = first + second
        elif keyword == "properties" and "additionalProperties" not in both:
            shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
            both[keyword] = first | second | shared
        else:
            raise Unenforceable(f"two values of `{keyword}` can't be combined in this model's syntax")
    return both
