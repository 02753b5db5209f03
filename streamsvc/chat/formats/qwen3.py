"""Qwen3 and Hermes: `⟦<tool_call>⟧{"name": …, "arguments": {…}}⟦</tool_call>⟧`."""

from dataclasses import replace

from streamsvc.chat.format import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Format
from streamsvc.chat.formats import json_text

PADDING = ("\n", "\n", "\n\n")
STOPS = ("<|im_end|>", "<|endoftext|>")

HERMES = Format(
    "hermes", (TOOL_CALL, TOOL_CALL_END), stops=STOPS, call=json_text.envelope, bare_call='{"name"'
)
FORMAT = replace(HERMES, name="qwen3", markers=(*HERMES.markers, THINK, THINK_END), reasoning_padding=PADDING)
