"""`streamsvc chat`: a terminal client that shows reasoning, answer and calls apart as they stream."""

import asyncio
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from streamsvc.cli.terminal import Style, styled
from streamsvc.client import Client
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Content, Done, Frame, Reasoning, ToolArgs, ToolCall
from streamsvc.protocol.reply import Reply, fold
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import decode_json


class _Screen:
    def __init__(self) -> None:
        self._section = ""

    def show(self, frame: Frame) -> None:
        match frame:
            case Reasoning(text=text):
                self._write("reasoning", text, "reasoning")
            case Content(text=text):
                self._write("answer", text, "plain")
            case ToolCall(index=index, name=name):
                self._write(f"call {index + 1}", f"{name} ", "call")
            case ToolArgs(index=index, text=text):
                self._write(f"call {index + 1}", text, "call")
            case Done(finish_reason=reason, usage=usage):
                self._write(
                    reason, f"{usage.prompt_tokens} tokens in, {usage.completion_tokens} out\n", "reasoning"
                )

    def _write(self, section: str, text: str, style: Style) -> None:
        if section != self._section:
            print("\n" * bool(self._section) + styled(f"[{section}] ", "label"), end="")
            self._section = section
        print(styled(text, style), end="", flush=True)


def run(args: Namespace) -> None:
    tools = decode_json(Path(args.tools).read_bytes()) if args.tools else None
    messages = [{"role": "system", "content": args.system}] if args.system else []
    asyncio.run(_check_connection(args))
    if sys.stdin.isatty():
        import readline  # noqa: F401 (importing it gives `input` editing and history)

        print("Ctrl-C stops a reply, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if not (line := _ask("> ")).strip():
                continue
            try:
                messages = _exchange(args, [*messages, {"role": "user", "content": line}], tools)
            except KeyboardInterrupt:
                print("\n[stopped; this exchange is forgotten]")
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(styled(f"[error] {error}", "label"))


def _ask(prompt: str) -> str:
    return input(prompt if sys.stdin.isatty() else "")


def _exchange(args: Namespace, messages: list[Json], tools: object) -> list[Json]:
    """Go on until the model answers without a call."""
    while True:
        reply = asyncio.run(_reply(args, messages, tools))
        messages.append(reply.message)
        if reply.finish_reason != "tool_calls":
            return messages
        for call in reply.tool_calls:
            result = _ask(f"result of {styled(call.name, 'plain')}> ")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def _check_connection(args: Namespace) -> None:
    async with Client(args.url, api_key=args.api_key):
        pass


async def _reply(args: Namespace, messages: list[Json], tools: object) -> Reply:
    # A connection a reply: none has to be kept alive while the user types.
    screen, frames = _Screen(), []
    async with Client(args.url, api_key=args.api_key) as client:
        async for frame in client.stream(messages, tools=tools):
            screen.show(frame)
            frames.append(frame)
    return fold(frames)
