"""One attempt to read a tool call. A format's syntax fills it in, and it decides what the client sees."""

from collections.abc import Callable

from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.frame_writer import FrameWriter, TextWriter
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import as_object

_ENDINGS = (Role.CALL_END, Role.CALLS_END, Role.HEADER, Role.END)


class CallBuilder:
    """Nothing is sent before the name is accepted, so a failed attempt can still go out as text.

    `accepts` says which names make a call here. A `tentative` call had no real opener, and stays
    unsent until its real closer has been seen. One that is made `thinking` ends with the reasoning.
    """

    def __init__(
        self,
        out: FrameWriter,
        text_writer: TextWriter,
        tools: dict[str, Json],
        accepts: Callable[[str], bool],
        *,
        tentative: bool,
        thinking: bool,
    ) -> None:
        self._out, self._text_writer, self._accepts = out, text_writer, accepts
        self._tools, self.tentative = tools, tentative
        self._endings = (*_ENDINGS, Role.THINK_END) if thinking else _ENDINGS
        self.name: str | None = None
        self._sent = False
        self._arguments: list[str] = []
        self._last = ""

    @property
    def parameters(self) -> Json:
        """The named tool's schema, if it has one."""
        return self._tools.get(self.name or "", {})

    def begin(self, name: str) -> bool:
        if not self._accepts(name):
            return False
        self.name = name
        if not self.tentative:
            self._send(name)
        return True

    def write(self, json_text: str) -> None:
        self._arguments.append(json_text)
        if self._sent:
            self._out.arguments(json_text)

    def write_last(self, json_text: str) -> None:
        """The text that closes the arguments. It waits for the call's end: a cut-off call must not parse."""
        self._last = json_text

    def add_members(self, members: list[str]) -> None:
        """Put more into arguments whose closing brace is waiting."""
        if members and self._last.endswith("}"):
            head = self._last[:-1]
            comma = "" if ("".join(self._arguments) + head).strip() == "{" else ", "
            self._last = head + comma + ", ".join(members) + "}"

    def absorbs(self, marker: Marker) -> bool:
        """Whether a marker inside a value is just more of the value."""
        return marker.role not in self._endings and (marker.role is not Role.CALL or self._sent)

    def finish(self) -> None:
        """The model has ended the call."""
        if not self._sent and self.name is not None:
            self._send(self.name)
        self.write(self._last)
        if as_object("".join(self._arguments)) is not None:
            self._out.end_call()
        else:
            self._out.malformed_calls += 1

    def _send(self, name: str) -> None:
        self._text_writer.interrupt()
        self._out.begin_call(name)
        self._out.arguments("".join(self._arguments))
        self._sent = True
