"""A whole reply, and `fold`, which builds one from the frames of a stream."""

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
    # Frames don't carry `token_ids` and `raw_text`, so only offline replies have them.
    token_ids: list[int] = []
    raw_text: str = ""
    id: str = ""  # the request's, as in its frames

    @property
    def message(self) -> dict[str, Any]:
        """This reply as an assistant message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


def fold(frames: Iterable[Frame]) -> Reply:
    """The reply that one request's frames add up to. They must end with `Done`."""
    reasoning: list[str] = []
    content: list[str] = []
    logprobs: list[Token] = []
    started_calls: dict[int, ToolCall] = {}  # these three are by the call's index
    arguments: dict[int, list[str]] = {}
    ended_calls: set[int] = set()
    for frame in frames:
        match frame:
            case Reasoning(text=text):
                reasoning.append(text)
            case Content(text=text):
                content.append(text)
            case ToolCall(index=index):
                started_calls[index] = frame
                arguments[index] = []
            case ToolArgs(index=index, text=text):
                arguments[index].append(text)
            case ToolEnd(index=index):
                ended_calls.add(index)
            case Logprobs():
                logprobs += frame.tokens
            case Done():
                calls = [
                    Call(call.call_id, call.name, "".join(arguments[index]), complete=index in ended_calls)
                    for index, call in started_calls.items()
                ]
                return Reply(
                    reasoning="".join(reasoning),
                    content="".join(content),
                    tool_calls=calls,
                    finish_reason=frame.finish_reason,
                    usage=frame.usage,
                    logprobs=logprobs,
                    id=frame.id,
                )
    raise ValueError("the frames have no done frame")
