"""The grammar of the arguments that `untyped` reads.

It allows a value only if the reader would give it the type that was meant. Where a parameter may be a
string, for example, `5` is read as "5", so the schema's integers are not offered.
"""

from collections.abc import Callable, Iterator

from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.raw_strings import raw_string_rule
from streamsvc.chat.grammar.schema_types import allowed_types
from streamsvc.chat.grammar.schema_variants import Member, object_members, variants
from streamsvc.protocol.request import Json

# Given a key (None for any) and the rule of its value, returns the rule of the whole parameter.
ParameterRule = Callable[[str | None, Rule], Rule]


def arguments_rule(
    lark: LarkBuilder, tool: Tool, parameter_rule: ParameterRule, value_terminator: str = ""
) -> Rule:
    """The tool's parameters, in the order that they are declared."""
    root = tool.parameters

    def value_rules(member: Member) -> Iterator[Rule]:
        read_as = allowed_types(root, member.key or "") or {"string"}
        for variant in variants(member.schema, root):
            type_name = variant["type"]
            if type_name == "string":
                yield raw_string_rule(lark, variant, strict=tool.strict, terminator=value_terminator)
            elif type_name in read_as and (type_name == "null" or "string" not in read_as):
                yield lark.sequence(lark.json(variant, root, strict=tool.strict), value_terminator)

    def object_rule(variant: Json) -> Rule | None:
        """None if a required parameter has no value that can be written."""
        parameters = []
        for member in object_members(variant):
            values = list(value_rules(member))
            if not values:
                if member.required:
                    return None
                continue
            parameter = parameter_rule(member.key, lark.choice(values))
            if member.required:
                parameters.append(lark.sequence(parameter))
            elif member.key is None:
                parameters.append(lark.repeat(parameter))
            else:
                parameters.append(lark.optional(parameter))
        return lark.sequence(*parameters)

    options = [object_rule(variant) for variant in variants(root, root)]
    return lark.choice(option for option in options if option is not None)
