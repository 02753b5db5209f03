"""Markers: the control tokens that give a model's output its structure, and the role that each can have."""

from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    THINK = auto()
    THINK_END = auto()
    CALL = auto()
    CALL_END = auto()
    CALLS_END = auto()  # closes a group of calls
    HEADER = auto()  # a message's header follows, which says what its body is
    PART = auto()  # means something inside a call or a header only
    FOREIGN = auto()  # a control token that the format doesn't use
    END = auto()


class Marker(NamedTuple):
    """A real control token. The same spelling in ordinary tokens is a `str`, and means nothing."""

    spelling: str
    role: Role


STOP = Marker("", Role.END)  # the model ended its turn
CUT = Marker("", Role.END)  # something else did

THINK = Marker("<think>", Role.THINK)
THINK_END = Marker("</think>", Role.THINK_END)
TOOL_CALL = Marker("<tool_call>", Role.CALL)
TOOL_CALL_END = Marker("</tool_call>", Role.CALL_END)
