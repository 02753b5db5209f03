"""Qwen3 and Hermes: `⟦<tool_call>⟧{"name": …, "arguments": {…}}⟦</tool_call>⟧`. Qwen3 adds reasoning."""

from collections.abc import Iterator
from dataclasses import replace

from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.syntaxes import json_calls
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker
from streamsvc.chat.parsing.syntax import ReasoningPadding

REASONING_PADDING = ReasoningPadding(after_opener="\n", before_closer="\n", after_closer="\n\n")
STOP_TOKENS = ("<|im_end|>", "<|endoftext|>")


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    envelope = json_calls.envelope_rule(lark, tool, "arguments")
    return lark.sequence(TOOL_CALL, "\n", envelope, "\n", TOOL_CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    separator = "\n" if text else ""
    for call in calls:
        envelope = json_calls.write_envelope(call, "arguments")
        yield from (separator, TOOL_CALL, f"\n{envelope}\n", TOOL_CALL_END)
        separator = "\n"


HERMES = Format(
    "hermes",
    markers=(TOOL_CALL, TOOL_CALL_END),
    stop_tokens=STOP_TOKENS,
    call=json_calls.read_envelope,
    bare_call="{",
    described_by='{"name"',
    bare_call_continuations=('"name"', '"arguments"'),
    grammar=GrammarSyntax(call=_call_rule),
    write_calls=_write_calls,
)
FORMAT = replace(
    HERMES,
    name="qwen3",
    markers=(*HERMES.markers, THINK, THINK_END),
    reasoning_padding=REASONING_PADDING,
)
