"""What the state machine needs to know of a format. `chat/formats/` fills it in for each family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner

# Reads one call, from after its opener to before its closer. If it returns before `CallBuilder.begin` has
# accepted a name, all that it read goes out as text.
CallReader = Callable[[Scanner, CallBuilder], Reader[None]]


class Header(NamedTuple):
    """What a message's header says about its body."""

    is_reasoning: bool
    recipient: str | None  # the tool's name, if the body is a call


class ReasoningPadding(NamedTuple):
    """The text that a template writes next to the think markers."""

    after_opener: str = ""  # a word here is a label, such as Gemma's "thought", and is not reasoning
    before_closer: str = ""
    after_closer: str = ""


_NO_PADDING = ReasoningPadding()


@dataclass(frozen=True)
class OutputSyntax:
    name: str
    markers: tuple[Marker, ...] = ()  # the vocabulary must have these
    optional: tuple[Marker, ...] = ()  # and may have these
    stop_tokens: tuple[str, ...] = ()  # tokens that end a turn, in case the generation config lacks them
    reasoning_padding: ReasoningPadding = _NO_PADDING
    drops_stray_think_markers: bool = False  # in the answer: an empty block of reasoning, or a lone closer

    call: CallReader | None = None

    # A bare call is one without its opening marker. It counts only if it names a declared tool.
    bare_call: str | None = None  # look for one wherever the answer has this text
    bare_call_continuations: tuple[str, ...] = ()  # if there are any, one must follow it, after any space
    bare_call_at_start: bool = False  # look for one at the start of the answer
    unmarked_calls: bool = False  # a bare call needs no closing marker either

    # For a model that writes a series of messages. `call` then reads the body of one with a recipient.
    header: Callable[[Scanner], Reader[Header | None]] | None = None

    def marker(self, role: Role) -> Marker | None:
        return next((marker for marker in self.markers + self.optional if marker.role is role), None)

    @property
    def reasoning_label(self) -> str:
        return self.reasoning_padding.after_opener.strip()
