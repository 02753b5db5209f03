"""Gemma 4: `⟦<|tool_call>⟧call:NAME{key:⟦<|"|>⟧text⟦<|"|>⟧,other:[1,{a:true}]}⟦<tool_call|>⟧`.

Its reasoning is `⟦<|channel>⟧thought\\nTEXT\\n⟦<channel|>⟧`.
"""

import re
from collections.abc import Iterator

from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.syntaxes import bare_key_json, bare_key_json_grammar
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner, is_call_end
from streamsvc.chat.parsing.syntax import ReasoningPadding

_CHANNEL = Marker("<|channel>", Role.THINK)
_CHANNEL_END = Marker("<channel|>", Role.THINK_END)
_CALL = Marker("<|tool_call>", Role.CALL)
_CALL_END = Marker("<tool_call|>", Role.CALL_END)

_NAME = re.compile(r"[^{\n]*")


def _read_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    if not (yield from scanner.accept("call:")):
        return
    name, following = yield from scanner.read_word(_NAME)
    if following == "{" and call.begin(name.strip()):
        yield from bare_key_json.read_arguments(scanner, call)
    elif is_call_end(following) and call.begin(name.strip()):
        call.write_closing("{}")


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    name = tool.unquoted_name
    arguments = bare_key_json_grammar.arguments_rule(lark, tool)
    return lark.sequence(_CALL, f"call:{name}", arguments, _CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    for call in calls:
        yield from (_CALL, f"call:{call.name}")
        yield from bare_key_json.write_value(call.arguments)
        yield _CALL_END


FORMAT = Format(
    "gemma4",
    markers=(_CHANNEL, _CHANNEL_END, _CALL, _CALL_END, bare_key_json.QUOTE),
    stop_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    reasoning_padding=ReasoningPadding(after_opener="thought\n", before_closer="\n"),
    drops_stray_think_markers=True,
    call=_read_call,
    bare_call="call:",
    grammar=GrammarSyntax(call=_call_rule),
    write_calls=_write_calls,
)
