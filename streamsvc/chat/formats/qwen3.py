"""Qwen3 and Hermes: `⟦<tool_call>⟧{"name": …, "arguments": {…}}⟦</tool_call>⟧`."""

from collections.abc import Iterator
from dataclasses import replace

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker

PADDING = ("\n", "\n", "\n\n")
STOPS = ("<|im_end|>", "<|endoftext|>")


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
    return rules.all(TOOL_CALL, "\n", json_text.envelope_rule(rules, tool, "arguments"), "\n", TOOL_CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    separator = "\n" if text else ""
    for call in calls:
        envelope = json_text.write_envelope(call, "arguments")
        yield from (separator, TOOL_CALL, f"\n{envelope}\n", TOOL_CALL_END)
        separator = "\n"


HERMES = Format(
    "hermes",
    (TOOL_CALL, TOOL_CALL_END),
    stops=STOPS,
    call=json_text.envelope,
    write_calls=_write_calls,
    grammar=GrammarSyntax(_call_rule),
    bare_call='{"name"',
)
FORMAT = replace(HERMES, name="qwen3", markers=(*HERMES.markers, THINK, THINK_END), reasoning_padding=PADDING)
