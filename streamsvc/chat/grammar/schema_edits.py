"""Rewrites a JSON schema on its way to llguidance. It edits copies, since the prompt shows the original."""

from collections.abc import Callable, Iterator
from typing import Any

from streamsvc.chat.grammar.schema_types import NUMERIC_KEYWORDS, resolve_reference
from streamsvc.protocol.request import Json

_DATA_KEYWORDS = ("enum", "const", "default", "examples")  # their values are not schemas
_ANNOTATIONS = ("description", "title", "default", "examples", "$comment")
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
        return {
            key: value
            for key, value in node.items()
            if key not in _ANNOTATIONS and value not in _NO_OP_VALUES.get(key, ())
        }

    return _edit_recursively(schema, edit)


def relaxations(schema: Json) -> Iterator[Json]:
    """The schema, and then versions without the keywords that llguidance is likeliest to reject."""
    yield schema
    yield _without(schema, "pattern")
    yield _without(schema, "pattern", *NUMERIC_KEYWORDS)


def self_contained(schema: Json, root: Json) -> Json:
    """A part of `root`, with a copy of each schema that it refers to, and nothing else of `root`."""
    new_names: dict[str, str] = {}  # by reference
    pending: list[tuple[str, Any]] = []

    def redirect(node: Json) -> Json:
        node.pop("$id", None)  # it would change what the references inside it are relative to
        target = resolve_reference(node, root)
        if target is not None:
            reference = node["$ref"]
            if reference not in new_names:
                new_names[reference] = f"streamsvc-{len(new_names)}"
                pending.append((new_names[reference], target))
            node["$ref"] = f"#/$defs/{new_names[reference]}"
        return node

    result = _edit_recursively(schema, redirect)
    definitions = {}
    while pending:
        name, target = pending.pop()
        definitions[name] = _edit_recursively(target, redirect) if isinstance(target, dict) else target
    return result | {"$defs": definitions} if definitions else result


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
