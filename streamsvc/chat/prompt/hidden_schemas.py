"""Rewrites a tool's schema into forms that its template shows. `probing.py` finds which forms it hides.

Some templates write a schema in a syntax of their own, and know only a few keywords. pydantic and zod put
nested models behind `$ref`, and optional values in `anyOf`, where such a template doesn't look.
Only the prompt is affected: grammars and parsers use the schema that was sent.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from streamsvc.chat.grammar.schema_types import as_list
from streamsvc.chat.prompt.references import COMBINATORS, CONTAINERS, inline_references, merge_schemas
from streamsvc.protocol.request import Json

# Inlining may add as much as the schema's own size, and this much more.
_EXTRA_BYTES_A_TOOL = 2**15
_EXTRA_BYTES_A_REQUEST = 2**20

_DETAILS = ("enum", "properties", *CONTAINERS, *COMBINATORS)  # what says more than a type does
_ANNOTATIONS = ("description", "default")
_NO_VALUE: Json = {"not": {}}  # zod writes this branch for a value that may be absent
_NULL_SCHEMA = {"type": ["null"]}  # A template that has no case for this type still prints a list of types.


@dataclass(frozen=True)
class HiddenSchemas:
    """What one template leaves out of a schema. The defaults describe a template that shows it whole."""

    # The keywords whose contents it hides. "type" stands for the details beside a list of types, and
    # "enum" for the enum of any type but string.
    keywords: frozenset[str] = frozenset()
    shows_unions_in_items: bool = True

    def reveal(self, tools: list[Json]) -> list[Json]:
        """A tool that has no reference and no hidden union keeps its schema."""
        if not self.keywords or not tools:
            return tools
        extra_bytes = min(_EXTRA_BYTES_A_TOOL, _EXTRA_BYTES_A_REQUEST // len(tools))
        return [tool | {"function": self._reveal_function(tool["function"], extra_bytes)} for tool in tools]

    def _reveal_function(self, function: Json, extra_bytes: int) -> Json:
        sent = function.get("parameters")
        if not sent:
            return function
        parameters = sent
        if "$ref" in self.keywords:
            parameters = inline_references(sent, len(msgspec.json.encode(sent)) + extra_bytes)
        parameters = self._merge_all_of(parameters)

        if isinstance(parameters.get("properties"), dict):
            sent_properties = sent["properties"] if isinstance(sent.get("properties"), dict) else {}
            properties = {
                name: self._reveal_parameter(schema, sent_properties.get(name))
                for name, schema in parameters["properties"].items()
            }
            parameters = parameters | {"properties": properties}
        # A template that hides a parameter's unions lists only `properties` at the top level.
        if "anyOf" in self.keywords and (unions := _unions_of(parameters)):
            function = _with_schema_in_description(function, unions)
        return function | {"parameters": parameters}

    def _reveal_parameter(self, inlined: Any, sent: Any) -> Any:
        rewritten = self._rewrite(inlined)
        if rewritten == sent or not self._hides_part_of(rewritten):
            return rewritten
        without_description = {key: value for key, value in inlined.items() if key != "description"}
        return _with_schema_in_description(rewritten, without_description)

    def _rewrite(self, schema: Any, *, keep_unions: bool = False) -> Any:
        """Rewrite the unions of this schema, and of all that it holds."""
        if isinstance(schema, list):
            return [self._rewrite(item) for item in schema]
        if not isinstance(schema, dict) or (keep_unions and schema.keys() & COMBINATORS):
            return schema
        schema = dict(self._merge_all_of(schema))
        if isinstance(schema.get("properties"), dict):
            properties = schema["properties"]
            schema["properties"] = {name: self._rewrite(child) for name, child in properties.items()}
        for keyword in schema.keys() & (*CONTAINERS, "anyOf", "oneOf"):
            is_shown_whole = keyword == "items" and self.shows_unions_in_items
            schema[keyword] = self._rewrite(schema[keyword], keep_unions=is_shown_whole)

        for keyword in _unions_of(schema):
            if keyword in self.keywords:
                return self._rewrite_union(schema, keyword)
        types = as_list(schema.get("type"))
        if "type" in self.keywords and len(types) == 2 and "null" in types and _has_details(schema):
            other_type = types[1] if types[0] == "null" else types[0]
            return self._or_null(schema | {"type": other_type})
        return schema

    def _merge_all_of(self, schema: Json) -> Json:
        if "allOf" not in self.keywords or not _has_typed_branch(schema.get("allOf")):
            return schema
        branches = [self._merge_all_of(branch) for branch in schema["allOf"] if isinstance(branch, dict)]
        return merge_schemas([*branches, _without(schema, "allOf")])

    def _rewrite_union(self, schema: Json, keyword: str) -> Json:
        rest = _without(schema, keyword)
        allows_null = any(map(_is_null, schema[keyword]))
        branches = [branch for branch in schema[keyword] if not _is_null(branch) and branch != _NO_VALUE]
        if len(branches) == 1 and isinstance(branches[0], dict):
            merged = merge_schemas([branches[0], rest])
            return self._or_null(merged) if allows_null else merged
        if "type" in rest:
            return schema
        if "oneOf" not in self.keywords:
            return _one_of(rest, [*branches, _NULL_SCHEMA] if allows_null else branches)
        return schema | {"type": _types_of(schema[keyword])}

    def _or_null(self, schema: Json) -> Json:
        """The schema with null allowed too, in a form that shows both."""
        if "nullable" in self.keywords:
            if not _has_details(schema):
                return schema | {"type": _types_of([schema, _NULL_SCHEMA])}
            if "oneOf" not in self.keywords:
                annotations = {key: schema[key] for key in _ANNOTATIONS if key in schema}
                branch = _without_null_value(_without(schema, *_ANNOTATIONS))
                return _one_of(annotations, [branch, _NULL_SCHEMA])
        return _without_null_value(schema) | {"nullable": True}

    def _hides_part_of(self, schema: Any) -> bool:
        """Whether a rewritten schema still has details under a keyword that the template hides."""
        if not isinstance(schema, dict):
            return False
        if "const" in self.keywords and "const" in schema:
            return True
        if "enum" in self.keywords and "enum" in schema and schema.get("type") != "string":
            return True
        properties = schema.get("properties")
        children = list(properties.values()) if isinstance(properties, dict) else []
        for keyword in CONTAINERS + COMBINATORS:
            held = as_list(schema.get(keyword))
            if keyword in self.keywords and any(map(_has_details, held)):
                return True
            children += held
        return any(map(self._hides_part_of, children))


def _unions_of(schema: Json) -> Json:
    return {key: schema[key] for key in ("anyOf", "oneOf") if _has_typed_branch(schema.get(key))}


def _has_typed_branch(branches: Any) -> bool:
    """False for branches that only add conditions, such as which properties are required."""
    if not isinstance(branches, list):
        return False
    return any(isinstance(branch, dict) and ("type" in branch or _has_details(branch)) for branch in branches)


def _has_details(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return "const" in schema or any(isinstance(schema.get(keyword), dict | list) for keyword in _DETAILS)


def _is_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    only_value = [schema["const"]] if "const" in schema else schema.get("enum")
    return schema.get("type") in ("null", ["null"]) or only_value == [None]


def _types_of(schemas: list[Any]) -> list[str]:
    """The names of their types. A schema that names none counts as "any"."""
    names: list[str] = []
    for schema in schemas:
        named = schema.get("type") if isinstance(schema, dict) else None
        names += map(str, as_list(named or "any"))
    return list(dict.fromkeys(names))


def _one_of(rest: Json, branches: list[Any]) -> Json:
    if rest.get("default") is None:  # A template adds a union's default to a string, where null is lost.
        rest = _without(rest, "default")
    return rest | {"oneOf": branches}


def _without_null_value(schema: Json) -> Json:
    """A template would write the null of an enum as the string "None"."""
    if not isinstance(schema.get("enum"), list):
        return schema
    return schema | {"enum": [value for value in schema["enum"] if value is not None]}


def _with_schema_in_description(described: Json, schema: Json) -> Json:
    note = f"JSON Schema: {msgspec.json.encode(schema).decode()}"
    description = described.get("description")
    return described | {"description": f"{description} {note}" if description else note}


def _without(schema: Json, *keywords: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keywords}
