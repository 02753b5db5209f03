"""The grammar of the arguments that `untyped` reads: it allows only what would be read as it was meant."""

from collections.abc import Callable

from streamsvc.chat.formats.schemas import allowed_types
from streamsvc.chat.formats.shapes import Member, members, raw_string, shapes
from streamsvc.chat.rules import Rule, Rules, Tool

# Given a key (None for any) and the rule of its value, the rule of the whole parameter.
Framing = Callable[[str | None, Rule], Rule]


def arguments_rule(rules: Rules, tool: Tool, frame: Framing, value_ending: str = "") -> Rule:
    root = tool.parameters

    def parameter(member: Member) -> Rule:
        read_as, values = allowed_types(root, member.key or "") or {"string"}, []
        for shape in shapes(member.schema, root):
            if (name := shape["type"]) == "string":
                values.append(raw_string(rules, shape, strict=tool.strict, ending=value_ending))
            elif name in read_as and (name == "null" or "string" not in read_as):
                values.append(rules.all(rules.json(shape, root, strict=tool.strict), value_ending))
        whole = frame(member.key, rules.any(values))
        return whole if member.required else rules.repeat(whole) if member.key is None else rules.maybe(whole)

    return rules.any(rules.all(*map(parameter, members(shape))) for shape in shapes(root, root))
