"""A whole reply, which is its stream, folded."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from streamsvc.protocol.frames import (
    Content,
    Done,
    FinishReason,
    Frame,
    Logprobs,
    Reasoning,
    Token,
    ToolArgs,
    ToolCall,
    ToolEnd,
    Usage,
)

# The two names that clients of chat completions know a message's reasoning by.
ReasoningField = Literal["reasoning_content", "reasoning"]


class Call(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text
    complete: bool  # False for a call that was cut off or malformed: don't run it


class Reply(Struct, frozen=True):
    reasoning: str
    content: str
    tool_calls: list[Call]
    finish_reason: FinishReason
    usage: Usage
    logprobs: list[Token] = []
    token_ids: list[int] = []  # these two don't travel in frames, so only offline replies have them
    raw_text: str = ""
    id: str = ""  # its frames'

    @property
    def message(self) -> dict[str, Any]:
        """This reply as an assistant message, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in optional.items() if v}


def fold(frames: Iterable[Frame]) -> Reply:
    reasoning: list[str] = []
    content: list[str] = []
    calls: dict[int, tuple[ToolCall, list[str]]] = {}
    whole: set[int] = set()
    tokens: list[Token] = []
    for frame in frames:
        match frame:
            case Reasoning(text=text):
                reasoning.append(text)
            case Content(text=text):
                content.append(text)
            case ToolCall(index=index):
                calls[index] = frame, []
            case ToolArgs(index=index, text=text):
                calls[index][1].append(text)
            case ToolEnd(index=index):
                whole.add(index)
            case Logprobs():
                tokens += frame.tokens
            case Done(finish_reason=reason, usage=usage):
                made = [
                    Call(c.call_id, c.name, "".join(args), c.index in whole) for c, args in calls.values()
                ]
                return Reply("".join(reasoning), "".join(content), made, reason, usage, tokens, id=frame.id)
    raise ValueError("the frames have no done frame")
