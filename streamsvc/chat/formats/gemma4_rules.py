"""The grammar of Gemma 4's arguments: JSON with bare keys, in sorted order, and a token for its quote."""

import re
from typing import Any

from streamsvc.chat.grammar.lark import NOTHING, LarkBuilder, Rule, Tool, Unenforceable
from streamsvc.chat.grammar.schema_shapes import Member, members, raw_string, shapes
from streamsvc.chat.markers import Marker
from streamsvc.protocol.request import Json

_IN_KEY = r'[^:{}\[\],"\s]'
_BARE_KEY = f"{_IN_KEY}(({_IN_KEY}| ){{0,60}}{_IN_KEY})?"


class Values:
    def __init__(self, rules: LarkBuilder, tool: Tool, quote: Marker) -> None:
        self._rules, self._tool, self._quote = rules, tool, quote

    def of(self, schema: Any) -> Rule:
        return self._rules.named(
            repr((self._tool.name, schema)),
            lambda: self._rules.any(map(self._shape, shapes(schema, self._tool.parameters))),
        )

    def _shape(self, shape: Json) -> Rule:
        rules, strict = self._rules, self._tool.strict
        match shape["type"]:
            case "string":
                return rules.all(self._quote, raw_string(rules, shape, strict=strict), self._quote)
            case "array" | "object" if "enum" in shape:
                return rules.any(map(self._constant, shape["enum"]))
            case "array":
                return rules.all("[", self._items(shape), "]")
            case "object":
                return rules.all("{", self._members(members(shape)), "}")
        return rules.json(shape, shape, strict=strict)

    def _constant(self, value: Any) -> Rule:
        if isinstance(value, list):
            fixed = {"prefixItems": [{"const": item} for item in value], "items": False}
            return self._shape({"type": "array", "minItems": len(value)} | fixed)
        fixed = {"properties": {key: {"const": item} for key, item in value.items()}, "required": list(value)}
        return self._shape({"type": "object", "additionalProperties": False} | fixed)

    def _items(self, shape: Json) -> Rule:
        rules, first, rest = self._rules, shape.get("prefixItems", []), shape.get("items", True)
        if isinstance(rest, list):  # the older spelling
            first, rest = rest, shape.get("additionalItems", True)
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        first, tail = (first or ([] if rest is False else [rest]))[:most], NOTHING
        if first and rest is not False:
            more = {"least": max(least - len(first), 0), "most": most and most - len(first)}
            tail = rules.repeat(",", self.of(rest), **more)
        elif least > len(first):
            raise Unenforceable("an array needs more items than it allows")
        for index, schema in reversed(list(enumerate(first))):
            item = "," if index else "", self.of(schema), tail
            tail = rules.define((rules.all if index < least else rules.maybe)(*item))
        return tail

    def _members(self, wanted: list[Member]) -> Rule:
        """From the last back: what may follow the brace, and what may follow another member."""
        rules, opening, following = self._rules, NOTHING, NOTHING
        for key, schema, required in sorted(wanted, key=lambda m: (m.key or "").lower(), reverse=True):
            member = rules.all(self._key(key), ":", self.of(schema))
            if key is None:
                following = rules.repeat(",", member)
            here = rules.all(member, following)
            opening = rules.define(here if required else rules.any([here, opening]))
            following = rules.define(
                rules.all((rules.all if required else rules.maybe)(",", member), following)
            )
        return opening

    def _key(self, key: str | None) -> Rule:
        if key is None:
            return Rule(f"/{_BARE_KEY}/")
        return self._rules.all(*([key] if re.fullmatch(_BARE_KEY, key) else [self._quote, key, self._quote]))
