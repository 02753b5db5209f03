"""`streamsvc chat`: a terminal client that streams the reasoning, answer and calls under labels."""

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


class _FramePrinter:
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
                counts = f"{usage.prompt_tokens} tokens in, {usage.completion_tokens} out\n"
                self._write(reason, counts, "reasoning")

    def _write(self, section: str, text: str, style: Style) -> None:
        if section != self._section:
            if self._section:
                print()
            print(styled(f"[{section}] ", "label"), end="")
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
            line = _read_line("> ")
            if not line.strip():
                continue
            try:
                messages = _run_tool_loop(args, [*messages, {"role": "user", "content": line}], tools)
            except KeyboardInterrupt:
                print("\n[stopped; this exchange is forgotten]")
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(styled(f"[error] {error}", "label"))


def _read_line(prompt: str) -> str:
    return input(prompt if sys.stdin.isatty() else "")


def _run_tool_loop(args: Namespace, messages: list[Json], tools: object) -> list[Json]:
    """Ask the user for each call's result, until the model answers without one. Returns the conversation."""
    while True:
        reply = asyncio.run(_stream_reply(args, messages, tools))
        messages.append(reply.message)
        if reply.finish_reason != "tool_calls":
            return messages
        for call in reply.tool_calls:
            result = _read_line(f"result of {styled(call.name, 'plain')}> ")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def _check_connection(args: Namespace) -> None:
    async with Client(args.url, api_key=args.api_key):
        pass


async def _stream_reply(args: Namespace, messages: list[Json], tools: object) -> Reply:
    printer = _FramePrinter()
    frames = []
    # Each reply has its own connection, so that none has to be kept alive while the user types.
    async with Client(args.url, api_key=args.api_key) as client:
        async for frame in client.stream(messages, tools=tools):
            printer.show(frame)
            frames.append(frame)
    return fold(frames)
