"""GLM-4.7 and 5.

⟦<tool_call>⟧NAME⟦<arg_key>⟧KEY⟦</arg_key>⟧⟦<arg_value>⟧VALUE⟦</arg_value>⟧…⟦</tool_call>⟧
"""

from collections.abc import Iterator
from functools import partial

from streamsvc.chat.formats.interface import Format, PastCall
from streamsvc.chat.formats.syntaxes.untyped import UntypedArguments, write_value
from streamsvc.chat.formats.syntaxes.untyped_grammar import arguments_rule
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.raw_strings import NO_TERMINATOR
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import ANY_TEXT, NON_SPACE, Reader, Scanner

_KEY = Marker("<arg_key>", Role.PART)
_KEY_END = Marker("</arg_key>", Role.PART)
_VALUE = Marker("<arg_value>", Role.PART)
_VALUE_END = Marker("</arg_value>", Role.PART)


def _read_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    yield from scanner.skip_space()
    name, _ = yield from scanner.read_word(NON_SPACE)
    following = yield from scanner.peek_past_space()
    if following not in (_KEY, TOOL_CALL_END) or not call.begin(name):
        return
    arguments = UntypedArguments(call)
    accept_end = partial(_accept_value_end, call, arguments)
    while (yield from scanner.accept_any(_KEY)):
        key, _ = yield from scanner.read_word(ANY_TEXT)
        separators = yield from scanner.accept_any(_KEY_END, _VALUE)
        if scanner.truncated:
            return
        arguments.begin_member(key)
        # A declared key makes up for one missing marker.
        if not separators or (len(separators) == 1 and not arguments.expects_key(key.strip())):
            call.reject()
        if not (yield from arguments.read_value(scanner, None, accept_end, key_opener=_KEY)):
            return
    # If anything else follows, the model may have meant more arguments, so the call is left incomplete.
    following = yield from scanner.peek_past_space()
    if isinstance(following, Marker) and (following == TOOL_CALL or call.is_ended_by(following)):
        arguments.end()


def _accept_value_end(call: CallBuilder, arguments: UntypedArguments, scanner: Scanner) -> Reader[bool]:
    """If `</arg_value>` is missing, the call's closer ends the value, and so does a whole key."""
    if (yield from scanner.accept_any(_VALUE_END)):
        return True
    start = scanner.tell()
    is_end = yield from scanner.accept(TOOL_CALL_END)
    if not is_end and (yield from scanner.accept(_KEY)):
        yield from scanner.accept(_KEY)  # the marker may be doubled
        key, _ = yield from scanner.read_word(ANY_TEXT)
        is_end = bool((yield from scanner.accept_any(_KEY_END, _VALUE)))
        if not is_end and any(key.startswith(declared) for declared in arguments.declared_keys):
            call.reject()  # the marker is no quotation: a key has run into its value
    scanner.seek(start)
    if is_end:
        arguments.note_missing_closer()
    return is_end


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    def parameter_rule(key: str | Rule, value: Rule) -> Rule:
        return lark.sequence(_KEY, key, _KEY_END, _VALUE, value, _VALUE_END)

    name = tool.unquoted_name
    arguments = arguments_rule(lark, tool, parameter_rule, NO_TERMINATOR)
    return lark.sequence(TOOL_CALL, name, arguments, TOOL_CALL_END)


def _write_calls(text: str, calls: list[PastCall]) -> Iterator[Marker | str]:
    yield text
    for call in calls:
        yield from (TOOL_CALL, call.name)
        for key, value in call.arguments.items():
            yield from (_KEY, key, _KEY_END, _VALUE, write_value(value), _VALUE_END)
        yield TOOL_CALL_END


FORMAT = Format(
    "glm",
    markers=(TOOL_CALL, TOOL_CALL_END, _KEY, _KEY_END, _VALUE, _VALUE_END),
    optional=(THINK, THINK_END),
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    call=_read_call,
    bare_call_at_start=True,
    grammar=GrammarSyntax(call=_call_rule),
    write_calls=_write_calls,
)
