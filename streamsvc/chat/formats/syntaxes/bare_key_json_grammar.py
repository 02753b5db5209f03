"""The grammar of the arguments that `bare_key_json` reads. Keys are sorted, as in Gemma 4's template."""

import re
from typing import Any

from streamsvc.chat.formats.syntaxes.bare_key_json import QUOTE
from streamsvc.chat.grammar.lark import EMPTY, MAX_REPEATS, LarkBuilder, Rule, Tool, Unenforceable
from streamsvc.chat.grammar.members import MemberRule, members_rule
from streamsvc.chat.grammar.raw_strings import NO_TERMINATOR, raw_string_rule
from streamsvc.chat.grammar.schema_variants import Member, object_members, variants
from streamsvc.protocol.request import Json

_KEY_CHAR = r"""[^:={}\[\],"'\s]"""
_BARE_KEY = f"{_KEY_CHAR}(({_KEY_CHAR}| ){{0,60}}{_KEY_CHAR})?"  # it may have spaces, but not at its ends


def arguments_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    return _BareKeyRules(lark, tool).value_rule(tool.parameters)


class _BareKeyRules:
    """Builds the rules for one tool's schema, by recursion."""

    def __init__(self, lark: LarkBuilder, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool

    def value_rule(self, schema: Any) -> Rule:
        def build() -> Rule:
            return self._lark.choice(map(self._variant_rule, variants(schema, self._tool.parameters)))

        # Each schema is defined once, so a schema that refers to itself becomes a recursive rule.
        # One with no references means the same in every tool.
        text = repr(schema)
        scope = self._tool.name if "$ref" in text else self._tool.strict
        return self._lark.define_once(f"{scope!r} {text}", build)

    def _variant_rule(self, variant: Json) -> Rule:
        lark = self._lark
        match variant["type"]:
            case "string":
                return lark.sequence(
                    QUOTE, raw_string_rule(lark, variant, NO_TERMINATOR, strict=self._tool.strict), QUOTE
                )
            case "array" | "object" if "enum" in variant:
                return lark.choice(self._variant_rule(_variant_for(value)) for value in variant["enum"])
            case "array":
                return lark.sequence("[", self._items_rule(variant), "]")
            case "object":
                return lark.sequence("{", self._members_rule(object_members(variant)), "}")
            case _:  # numbers, booleans and null are written as in JSON
                return lark.json(variant, variant, strict=self._tool.strict)

    def _items_rule(self, variant: Json) -> Rule:
        """What stands between an array's brackets. It is built from the last item back to the first."""
        lark = self._lark
        min_items = variant.get("minItems", 0)
        max_items = variant.get("maxItems")
        if max_items is not None and max_items > MAX_REPEATS:  # no reply is that long
            max_items = None
        prefix_schemas = variant.get("prefixItems", [])
        rest_schema = variant.get("items", True)
        if isinstance(rest_schema, list):  # the spelling of older drafts
            prefix_schemas = rest_schema
            rest_schema = variant.get("additionalItems", True)
        if not prefix_schemas and rest_schema is not False:
            prefix_schemas = [rest_schema]  # the first item needs a rule of its own, as it has no comma
        prefix_schemas = prefix_schemas[:max_items]
        prefix_count = len(prefix_schemas)

        tail = EMPTY
        if prefix_schemas and rest_schema is not False:
            min_count = max(min_items - prefix_count, 0)
            max_count = None if max_items is None else max_items - prefix_count
            tail = lark.repeat(",", self.value_rule(rest_schema), min_count=min_count, max_count=max_count)
        elif min_items > prefix_count:
            raise Unenforceable("an array needs more items than it allows")

        for index in reversed(range(prefix_count)):
            comma = "," if index > 0 else ""
            item = self.value_rule(prefix_schemas[index])
            if index < min_items:
                tail = lark.define(lark.sequence(comma, item, tail))
            else:
                tail = lark.define(lark.optional(comma, item, tail))
        return tail

    def _members_rule(self, members: list[Member]) -> Rule:
        rules = []
        for member in sorted(members, key=lambda member: (member.key or "").lower()):
            pair = self._lark.sequence(self._key_rule(member.key), ":", self.value_rule(member.schema))
            rules.append(MemberRule(pair, member.required, repeats=member.key is None))
        return members_rule(self._lark, rules, ",")

    def _key_rule(self, key: str | None) -> Rule:
        if key is None:
            return Rule(f"/{_BARE_KEY}/")
        if re.fullmatch(_BARE_KEY, key):
            return self._lark.sequence(key)
        return self._lark.sequence(QUOTE, key, QUOTE)


def _variant_for(constant: list[Any] | Json) -> Json:
    """A variant that allows only this array or object."""
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    properties = {key: {"const": item} for key, item in constant.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(constant),
        "additionalProperties": False,
    }
