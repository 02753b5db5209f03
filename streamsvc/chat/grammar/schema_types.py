"""Which JSON types a tool's schema allows a parameter, through references and unions."""

from typing import Any
from urllib.parse import unquote

from streamsvc.protocol.request import Json

TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
TYPE_NAMES |= {str: "string", list: "array", dict: "object"}


def referred(schema: Json, root: Json) -> Any:
    """What a schema's `$ref` points to, or None."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference[:2] not in ("#", "#/"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        table = {str(n): item for n, item in enumerate(target)} if isinstance(target, list) else target
        target = table.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(table, dict) else None
    return target


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """A schema and every one that it refers to or combines."""
    found: dict[int, Json] = {}
    pending = [schema]
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        pending.append(referred(schema, root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += listed(schema.get(keyword))
    return list(found.values())


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _properties(objects: list[Json]) -> list[Json]:
    return [schema["properties"] for schema in objects if isinstance(schema.get("properties"), dict)]


def declared_keys(parameters: Json) -> list[str]:
    return [key for table in _properties(_alternatives(parameters, parameters)) for key in table]


def _of_parameter(parameters: Json, key: str) -> list[Json]:
    objects = _alternatives(parameters, parameters)
    declared = [table[key] for table in _properties(objects) if key in table]
    declared = declared or [schema.get("additionalProperties") for schema in objects]
    return _alternatives({"anyOf": declared}, parameters)


def _values(schema: Json) -> list[Any]:
    return [*listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]


def listed_strings(parameters: Json, key: str) -> set[str]:
    return {v for schema in _of_parameter(parameters, key) for v in _values(schema) if isinstance(v, str)}


def allowed_types(parameters: Json, key: str) -> set[str]:
    """Empty where the schema doesn't say. Listed strings beside other types don't count."""
    types: set[str] = set()
    any_string = False
    for schema in _of_parameter(parameters, key):
        named = {str(name).lower() for name in listed(schema.get("type"))}
        types |= named
        any_string |= "string" in named and not _values(schema)
        if "type" not in schema:
            types.update(TYPE_NAMES[type(value)] for value in _values(schema))
            types.update(
                name for name, sign in (("object", "properties"), ("array", "items")) if sign in schema
            )
        if schema.get("nullable") is True:
            types.add("null")
    if not any_string and types - {"string", "null"}:
        types.discard("string")
    return types | {"integer"} if "number" in types else types
