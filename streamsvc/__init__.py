"""Streaming inference whose structure lives in token ids. What is not in `__all__` is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamsvc.protocol.errors import LoadError, RequestError
from streamsvc.protocol.frames import (
    Content,
    Done,
    Frame,
    Logprobs,
    Reasoning,
    Start,
    ToolArgs,
    ToolCall,
    ToolEnd,
    Usage,
)
from streamsvc.protocol.reply import Call, Reply, fold

if TYPE_CHECKING:
    from streamsvc.chat_codec import ChatCodec
    from streamsvc.client import Client
    from streamsvc.offline import LLM

__all__ = [
    "LLM",
    "Call",
    "ChatCodec",
    "Client",
    "Content",
    "Done",
    "Frame",
    "LoadError",
    "Logprobs",
    "Reasoning",
    "Reply",
    "RequestError",
    "Start",
    "ToolArgs",
    "ToolCall",
    "ToolEnd",
    "Usage",
    "fold",
]

# Each is imported when first used, so that a client doesn't pay for tokenizers, nor the engine for sockets.
_LAZY = {"ChatCodec": "chat_codec", "Client": "client", "LLM": "offline"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
