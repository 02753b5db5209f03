"""The grammar of the arguments that `untyped` reads: it allows only what would be read as it was meant."""

from collections.abc import Callable, Iterator

from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.schema_shapes import Member, members, raw_string, shapes
from streamsvc.chat.grammar.schema_types import allowed_types
from streamsvc.protocol.request import Json

# Given a key (None for any) and the rule of its value, the rule of the whole parameter.
Framing = Callable[[str | None, Rule], Rule]


def arguments_rule(rules: LarkBuilder, tool: Tool, frame: Framing, value_ending: str = "") -> Rule:
    root = tool.parameters

    def values(member: Member) -> Iterator[Rule]:
        read_as = allowed_types(root, member.key or "") or {"string"}
        for shape in shapes(member.schema, root):
            if (name := shape["type"]) == "string":
                yield raw_string(rules, shape, strict=tool.strict, ending=value_ending)
            elif name in read_as and (name == "null" or "string" not in read_as):
                yield rules.all(rules.json(shape, root, strict=tool.strict), value_ending)

    def parameters(shape: Json) -> Rule | None:
        parts = []
        for member in members(shape):
            if options := list(values(member)):
                times = rules.all if member.required else rules.repeat if member.key is None else rules.maybe
                parts.append(times(frame(member.key, rules.any(options))))
            elif member.required:
                return None
        return rules.all(*parts)

    return rules.any(filter(None, map(parameters, shapes(root, root))))
