"""Qwen3.5 and later, and Qwen3-Coder. Only the outer pair are tokens; the tags inside are ordinary text.

⟦<tool_call>⟧ <function=NAME> <parameter=KEY>\\nVALUE\\n</parameter> … </function> ⟦</tool_call>⟧
"""

from collections.abc import Iterator

from streamsvc.chat.formats import qwen3
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.syntaxes import xml_parameters
from streamsvc.chat.formats.syntaxes.untyped import write_value
from streamsvc.chat.formats.syntaxes.untyped_grammar import arguments_rule
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.raw_strings import ValueSyntax
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker

_VALUE_SYNTAX = ValueSyntax(
    terminator="\n</parameter>\n", reserved=("</parameter>", "<parameter="), reserved_at_end=("</function>",)
)


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    def parameter_rule(key: str | Rule, value: Rule) -> Rule:
        tag = lark.terminal("<parameter=", key, ">\n")
        return lark.sequence(tag, value)

    arguments = arguments_rule(lark, tool, parameter_rule, _VALUE_SYNTAX)
    function_tag = f"\n<function={tool.unquoted_name}>\n"
    return lark.sequence(TOOL_CALL, function_tag, arguments, "</function>\n", TOOL_CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    separator = "\n\n" if text else ""
    for call in calls:
        yield from (separator, TOOL_CALL, f"\n<function={call.name}>\n")
        for key, value in call.arguments.items():
            yield f"<parameter={key}>\n{write_value(value)}\n</parameter>\n"
        yield from ("</function>\n", TOOL_CALL_END)
        separator = "\n"


FORMAT = Format(
    "qwen3-xml",
    markers=(TOOL_CALL, TOOL_CALL_END),
    optional=(THINK, THINK_END),
    stop_tokens=qwen3.STOP_TOKENS,
    reasoning_padding=qwen3.REASONING_PADDING,
    call=xml_parameters.read_call,
    bare_call="<function=",
    described_by="<function=",
    grammar=GrammarSyntax(call=_call_rule),
    write_calls=_write_calls,
)
