"""Finds the keywords of a JSON schema that llama.cpp would silently ignore.

`llamacpp.py` refuses a schema that has any, since the output might not match it.
"""

from collections.abc import Iterator
from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_ALWAYS_ALLOWED = _ANNOTATIONS | {"type", "$defs", "definitions"}

# llama.cpp enforces the first of these that a schema has, and ignores the keywords beside it.
_EXCLUSIVE_KEYWORDS = ("$ref", "anyOf", "oneOf", "const", "enum", "pattern", "format")
_KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}
_ENFORCED_FORMATS = ("date", "time", "date-time", "uuid")

_HAS_NAMED_SUBSCHEMAS = {"properties", "$defs", "definitions"}
_HAS_SUBSCHEMAS = {"items", "additionalProperties", "anyOf", "oneOf"}  # one schema, or a list of them


def ignored_keywords(schema: Any) -> Iterator[str]:
    """Yield the ignored keywords of a schema and of all its subschemas."""
    if not isinstance(schema, dict):
        return
    allowed = _ALWAYS_ALLOWED | _keywords_read(schema)
    for keyword, value in schema.items():
        if keyword not in allowed:
            yield keyword
        elif keyword in _HAS_NAMED_SUBSCHEMAS and isinstance(value, dict):
            for subschema in value.values():
                yield from ignored_keywords(subschema)
        elif keyword in _HAS_SUBSCHEMAS:
            for subschema in _as_list(value):
                yield from ignored_keywords(subschema)
        elif not _is_value_enforced(keyword, value, schema):
            yield keyword


def _keywords_read(schema: dict[str, Any]) -> set[str]:
    """The constraining keywords that llama.cpp looks for in this schema."""
    for keyword in _EXCLUSIVE_KEYWORDS:
        if keyword in schema:
            return {keyword}
    keywords: set[str] = set()
    for type_name in _as_list(schema.get("type")):
        keywords.update(_KEYWORDS_BY_TYPE.get(str(type_name), ()))
    return keywords


def _is_value_enforced(keyword: str, value: Any, schema: dict[str, Any]) -> bool:
    """llama.cpp enforces some keywords only with certain values, or beside another keyword."""
    match keyword:
        case "pattern":
            return str(value).startswith("^") and str(value).endswith("$")
        case "format":
            return value in _ENFORCED_FORMATS
        case "$ref":
            return str(value).startswith("#/")
        case "required":
            return all(key in schema.get("properties", ()) for key in value)
        case "minItems" | "maxItems":
            return "items" in schema
    return True


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
