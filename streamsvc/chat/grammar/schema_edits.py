"""Rewrites a JSON schema on its way to llguidance. It edits copies, since the prompt shows the original."""

from collections.abc import Callable, Iterator
from typing import Any

from streamsvc.chat.grammar.schema_types import NUMERIC_KEYWORDS, is_local_reference
from streamsvc.protocol.request import Json

_DATA_KEYWORDS = ("enum", "const", "default", "examples")  # their values are not schemas
_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")  # they map names to schemas

# These values constrain nothing. They are common in generated schemas, and llguidance rejects them.
_NO_OP_VALUES: dict[str, list[Any]] = {
    "propertyNames": [{"type": "string"}],
    "uniqueItems": [False],
    "format": ["path", "file-path", "directory-path", "binary", "password"],
}


def normalised(schema: Json) -> Json:
    """The schema with OpenAPI's `nullable` as a type, and without keywords that constrain nothing."""

    def edit(node: Json) -> Json:
        if node.get("nullable") is True and isinstance(node.get("type"), str):
            node["type"] = [node["type"], "null"]
        return {key: value for key, value in node.items() if value not in _NO_OP_VALUES.get(key, ())}

    return _edit_recursively(schema, edit)


def relaxations(schema: Json) -> Iterator[Json]:
    """The schema, and then versions without the keywords that llguidance is likeliest to reject."""
    yield schema
    yield _without(schema, "pattern")
    yield _without(schema, "pattern", *NUMERIC_KEYWORDS)


def rebased(schema: Json, new_root: str) -> Json:
    """The schema with `new_root` in place of the `#` in each reference."""

    def edit(node: Json) -> Json:
        if is_local_reference(node.get("$ref")):
            node["$ref"] = new_root + node["$ref"].removeprefix("#")
        return node

    return _edit_recursively(_without(schema, "$id"), edit)


def _without(schema: Json, *keywords: str) -> Json:
    def edit(node: Json) -> Json:
        return {key: value for key, value in node.items() if key not in keywords}

    return _edit_recursively(schema, edit)


def _edit_recursively(schema: Json, edit: Callable[[Json], Json]) -> Json:
    """Apply `edit` to a copy of the schema and of each schema inside it, innermost first."""

    def edit_value(value: Any, keyword: str = "") -> Any:
        if keyword in _DATA_KEYWORDS or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [edit_value(item) for item in value]
        if keyword in _MAP_KEYWORDS:
            return {name: edit_value(item) for name, item in value.items()}
        return _edit_recursively(value, edit)

    return edit({keyword: edit_value(value, keyword) for keyword, value in schema.items()})
