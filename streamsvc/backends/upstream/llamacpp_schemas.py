"""The parts of a JSON schema that llama.cpp would pass over in silence."""

from collections.abc import Iterator
from typing import Any

_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_NAMED = {"properties", "$defs", "definitions"}
_ALONE = ("$ref", "anyOf", "oneOf", "const", "enum", "pattern", "format")  # each hides the keywords beside it
_FORMATS = ("date", "time", "date-time", "uuid")
_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}


def passed_over(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    types = given if isinstance(given := schema.get("type"), list) else [given]
    alone = next((keyword for keyword in _ALONE if keyword in schema), None)
    known = {alone} if alone else {keyword for type in types for keyword in _BY_TYPE.get(str(type), ())}
    for keyword, value in schema.items():
        if keyword not in known | _NOTES | {"type", "$defs", "definitions"}:
            yield keyword
        elif keyword in _NAMED and isinstance(value, dict):
            for inner in value.values():
                yield from passed_over(inner)
        elif keyword in ("items", "additionalProperties", "anyOf", "oneOf"):
            for inner in value if isinstance(value, list) else [value]:
                yield from passed_over(inner)
        elif not _honoured(keyword, value, schema):
            yield keyword


def _honoured(keyword: str, value: Any, schema: dict[str, Any]) -> bool:
    match keyword:
        case "pattern":
            return str(value).startswith("^") and str(value).endswith("$")
        case "format":
            return value in _FORMATS
        case "$ref":
            return str(value).startswith("#/")
        case "required":
            return all(key in schema.get("properties", ()) for key in value)
        case "minItems" | "maxItems":
            return "items" in schema
    return True
