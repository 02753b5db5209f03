"""Reads the inside of Qwen's XML: `<function=NAME> <parameter=KEY>\\nVALUE\\n</parameter> … </function>`.

The tags are ordinary text, which a value may contain. So what surrounds a tag decides whether it ends a
value. A value that has ended is then checked for tags that were more likely meant as structure.
"""

import re
from collections.abc import Sequence

from streamsvc.chat.formats.syntaxes.untyped import UntypedArguments
from streamsvc.chat.markers import END_OF_TURN, TOOL_CALL, TOOL_CALL_END, Marker
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner

_TAG_NAME = re.compile(r"[^>\n]*")
_VALUE_TEXT = re.compile(r"[^<]*+(?:<(?=[^/p])[^<]*+)*+")  # stops at what may be `</` or `<parameter=`

_PARAMETER_TAG = re.compile(r"</parameter>|<parameter(=(?P<key>[^<>\n]*)| [^<>\n]*)?>")
_NEXT_TAG = re.compile(r"\s*+(?!</)[^>\n]{1,200}>")  # it may have lost its start
_ONLY_CLOSERS = re.compile(r"(\s*+</parameter>){0,8}\s*+\Z")
_CLOSING_TAG = re.compile(r"</([\w:-]+)>\Z")


def read_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    name = yield from _read_tag(scanner, "<function=")
    if name is None or not call.begin(name):
        return
    yield from scanner.accept(f"<function={name}>")  # the tag may be doubled
    arguments = UntypedArguments(call, strips_final_newline=True)
    yield from _ParameterReader(call, arguments).read_all(scanner)


class _ParameterReader:
    def __init__(self, call: CallBuilder, arguments: UntypedArguments) -> None:
        self._call = call
        self._arguments = arguments
        self._irregular_keys = [key for key in arguments.declared_keys if not _TAG_NAME.fullmatch(key)]

        # The rest describes the current value.
        self._is_inline = False  # it starts on the line of its tag
        self._lacks_closer = False

    def read_all(self, scanner: Scanner) -> Reader[None]:
        while (key := (yield from self._read_key(scanner))) is not None:
            self._arguments.begin_member(key)
            self._is_inline = (yield from scanner.peek()) != "\n"
            if not self._is_inline:
                scanner.advance()
            if not (yield from self._arguments.read_value(scanner, _VALUE_TEXT, self._accept_value_end)):
                return
            self._check_value(key, self._arguments.value_text())

        function_closed = yield from _accept_function_end(scanner)
        following = yield from scanner.peek_past_space()
        call_is_over = isinstance(following, Marker) or (yield from scanner.is_at("<function="))
        if following == TOOL_CALL_END or (function_closed and call_is_over):
            self._arguments.end()

    def _read_key(self, scanner: Scanner) -> Reader[str | None]:
        return _read_tag(scanner, "<parameter=", self._irregular_keys)

    def _accept_value_end(self, scanner: Scanner) -> Reader[bool]:
        """`</parameter>` ends a value only before a parameter or the function's end."""
        parameter_closed = yield from scanner.accept("</parameter>")
        value_end = scanner.tell()
        function_closed = yield from _accept_function_end(scanner)
        following = yield from scanner.peek_past_space()
        if following == TOOL_CALL_END:  # the real closer makes up for one missing tag
            is_end = parameter_closed or function_closed
        elif function_closed:
            call_is_over = following in (END_OF_TURN, TOOL_CALL) or (yield from scanner.accept("<function="))
            is_end = parameter_closed and call_is_over
        elif parameter_closed:
            is_end = yield from scanner.accept("<parameter=")
        else:
            is_end = yield from self._accept_new_parameter(scanner)
        self._lacks_closer = not parameter_closed
        scanner.seek(value_end)
        return is_end

    def _accept_new_parameter(self, scanner: Scanner) -> Reader[bool]:
        """Consume a tag that has a line to itself, and names a parameter that the call has yet to give."""
        if not self._arguments.is_at_line_start:
            return False
        key = yield from self._read_key(scanner)
        if key is None or key in self._arguments.keys or not self._arguments.expects_key(key):
            return False
        return self._is_inline or (yield from scanner.peek()) == "\n"

    def _check_value(self, key: str, text: str) -> None:
        if "<parameter=" in text or "</parameter>" in text:
            self._call.quotes_markup = True
        if self._lacks_closer:
            self._arguments.note_missing_closer()
            if _may_end_in_misspelled_closer(text):
                self._call.reject()
        opener_is_doubled = text.startswith(f"<parameter={key}>")
        if opener_is_doubled or _ends_in_misplaced_function_end(text) or self._has_unpaired_tag(text):
            self._call.reject()

    def _has_unpaired_tag(self, text: str) -> bool:
        """Whether a parameter's tag lacks its partner in the value, and stands where a real one would."""
        openers = []
        for tag in _PARAMETER_TAG.finditer(text):
            if tag[0] != "</parameter>":
                openers.append(tag)
            elif openers:
                openers.pop()
            elif self._looks_like_real_closer(text, tag):
                return True
        return any(self._looks_like_real_opener(text, tag) for tag in openers)

    def _looks_like_real_opener(self, text: str, tag: re.Match[str]) -> bool:
        if tag["key"] is None:
            return False
        if tag[0] == text.removesuffix("\n"):  # the tag is the whole value
            return self._arguments.expects_key(tag["key"])
        return self._is_inline or _starts_line(text, tag.start()) or text.startswith("\n", tag.end())

    def _looks_like_real_closer(self, text: str, tag: re.Match[str]) -> bool:
        """It does if it is doubled, or if a garbled opener follows it."""
        if _ONLY_CLOSERS.match(text, tag.end()):
            return self._is_inline or _starts_line(text, tag.start())
        next_tag = _NEXT_TAG.match(text, tag.end())
        words = re.findall(r"[\w.-]+", next_tag[0]) if next_tag else []
        return any(word.startswith("param") or word in self._arguments.declared_keys for word in words)


def _read_tag(scanner: Scanner, opening: str, irregular_names: Sequence[str] = ()) -> Reader[str | None]:
    """Read a tag such as `<function=NAME>`, and return the name. If there is none, consume nothing.

    `irregular_names` contain a character that would end the tag, so each is tried whole first.
    """
    for name in sorted(irregular_names, key=len, reverse=True):
        if (yield from scanner.accept(f"{opening}{name}>")):
            return name
    start = scanner.tell()
    if (yield from scanner.accept(opening)):
        name, following = yield from scanner.read_word(_TAG_NAME)
        if following == ">":
            scanner.advance()
            return name
    scanner.seek(start)
    return None


def _accept_function_end(scanner: Scanner) -> Reader[bool]:
    if not (yield from scanner.accept("</function>")):
        return False
    yield from scanner.accept("</function>")  # the tag may be doubled
    return True


def _starts_line(text: str, index: int) -> bool:
    return index == 0 or text[index - 1] == "\n"


def _may_end_in_misspelled_closer(text: str) -> bool:
    """Whether the value ends in some tag, other than the closer of an element that it opened itself."""
    last_line = text.rstrip().rpartition("\n")[2]
    if closing_tag := _CLOSING_TAG.search(last_line):
        return not re.search(rf"<{closing_tag[1]}[\s>]", text)
    return last_line.endswith(">") or last_line.lstrip().startswith("<") or "</" in last_line


def _ends_in_misplaced_function_end(text: str) -> bool:
    last_line = text.rstrip().rpartition("\n")[2]
    return last_line.endswith("</function>") and "<function" not in text
