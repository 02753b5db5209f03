"""The grammar of the arguments that `bare_key_json` reads. Keys are sorted, as in Gemma 4's template."""

import re
from typing import Any, NamedTuple

from streamsvc.chat.formats.syntaxes.bare_key_json import QUOTE
from streamsvc.chat.grammar.lark import EMPTY, MAX_REPEATS, LarkBuilder, Rule, Tool, Unenforceable
from streamsvc.chat.grammar.raw_strings import NO_TERMINATOR, raw_string_rule
from streamsvc.chat.grammar.schema_variants import Member, object_members, variants
from streamsvc.protocol.request import Json

_KEY_CHAR = r"""[^:={}\[\],"'\s]"""
_BARE_KEY = f"{_KEY_CHAR}(({_KEY_CHAR}| ){{0,60}}{_KEY_CHAR})?"  # it may have spaces, but not at its ends


class _MemberRun(NamedTuple):
    """The rules for some consecutive members of an object. The first member that is written has no comma."""

    after_brace: Rule  # one or more of them, when none was written before
    after_member: Rule  # any of them, each with its comma
    may_be_empty: bool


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
        return self._lark.define_once(repr((self._tool.name, schema)), build)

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
        """What stands between an object's braces."""
        if not members:
            return EMPTY
        run = self._member_run(sorted(members, key=lambda member: (member.key or "").lower()))
        return self._lark.optional(run.after_brace) if run.may_be_empty else run.after_brace

    def _member_run(self, members: list[Member]) -> _MemberRun:
        """It splits the members in halves, since llguidance's stack overflows on a long chain of rules."""
        if len(members) == 1:
            return self._single_member_run(members[0])
        lark = self._lark
        middle = len(members) // 2
        first = self._member_run(members[:middle])
        second = self._member_run(members[middle:])
        after_brace = [lark.sequence(first.after_brace, second.after_member)]
        if first.may_be_empty:
            after_brace.append(second.after_brace)
        return _MemberRun(
            after_brace=lark.define(lark.choice(after_brace)),
            after_member=lark.define(lark.sequence(first.after_member, second.after_member)),
            may_be_empty=first.may_be_empty and second.may_be_empty,
        )

    def _single_member_run(self, member: Member) -> _MemberRun:
        lark = self._lark
        pair = lark.sequence(self._key_rule(member.key), ":", self.value_rule(member.schema))
        if member.key is None:
            more_pairs = lark.repeat(",", pair)
            return _MemberRun(lark.sequence(pair, more_pairs), more_pairs, may_be_empty=True)
        if member.required:
            return _MemberRun(pair, lark.sequence(",", pair), may_be_empty=False)
        return _MemberRun(pair, lark.optional(",", pair), may_be_empty=True)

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
