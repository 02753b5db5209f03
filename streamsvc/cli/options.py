"""The commands and their options."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any, get_args

from streamsvc.backends.local.messages import ENGINE_TIMEOUT, Device, DType
from streamsvc.backends.upstream import DEFAULT_TIMEOUT, UpstreamKind
from streamsvc.protocol import limits
from streamsvc.protocol.reply import ReasoningField


def _byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500000000, 500MB or 2GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _key(text: str) -> str:
    """A file of secrets often ends in a line break."""
    if text and not (text.strip() and text.strip().isprintable()):
        raise argparse.ArgumentTypeError("a key is one line of printable characters")
    return text.strip()


def _add_serving(parser: argparse.ArgumentParser) -> None:
    def group(title: str) -> Callable[..., None]:
        arguments = parser.add_argument_group(title)

        def add(flag: str, metavar: str | None, help: str, **more: Any) -> None:
            shown = " (default: %(default)s)" if more.get("default") else ""
            arguments.add_argument(flag, metavar=metavar, help=help + shown, **more)

        return add

    add = group("the port")
    add("--host", None, "the address to bind", default="127.0.0.1")
    add("--port", None, "0 takes any free one", type=_port, default=8000)
    add("--allow-origin", "ORIGIN", "let its pages use the server; repeatable", action="append", default=[])
    add(
        "--allow-host", "NAME", "a proxy's name for a keyless server; repeatable", action="append", default=[]
    )
    add("--tls-cert", "FILE", "serve HTTPS and WSS with this PEM chain")
    add("--tls-key", "FILE", "its private key, if that is not in the same file")
    add("--served-model-name", "NAME", "the model's name for clients (default: MODEL)")
    fields = get_args(ReasoningField)
    add("--reasoning-field", None, "its name in chat completions", choices=fields, default=fields[0])

    add = group("limits")
    add("--max-model-len", "N", "the most tokens in a prompt and its reply", type=int)
    add("--max-queue", "N", "the most requests with no token yet", type=_count, default=limits.QUEUE)
    add("--max-connections", "N", "the most that are open", type=_count, default=limits.CONNECTIONS)
    add("--drain-timeout", "SECONDS", "how long requests may go on after SIGTERM", type=_seconds, default=25)

    add = group("our own engine")
    add("--device", None, "where it runs", choices=get_args(Device), default="auto")
    add("--dtype", None, "auto is the checkpoint's", choices=get_args(DType), default="auto")
    add("--max-running", "N", "the most requests in a batch; others wait", type=int)
    add("--kv-cache-size", "BYTES", "such as 2GiB", type=_byte_count)
    add("--engine-timeout", "SECONDS", "a longer step is a hang", type=_seconds, default=ENGINE_TIMEOUT)

    add = group("another server as the engine")
    add("--upstream", "URL", "a vLLM, SGLang or llama.cpp server")
    add("--upstream-kind", None, "which of them", choices=get_args(UpstreamKind), default="auto")
    add("--upstream-api-key", "KEY", "default: $STREAMSVC_UPSTREAM_API_KEY", type=_key)
    add("--upstream-timeout", "SECONDS", "its longest silence", type=_seconds, default=DEFAULT_TIMEOUT)
    parser.set_defaults(upstream_api_key=os.environ.get("STREAMSVC_UPSTREAM_API_KEY"))


def parser() -> argparse.ArgumentParser:
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    model.add_argument("--format", metavar="NAME", help="the output format (default: detected)")
    model.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template to use instead of the model's"
    )
    model.add_argument(
        "--reasoning-in-content",
        action="store_true",
        help="take one whole <think> block at the start of a past answer for its reasoning",
    )
    model.add_argument(
        "--trust-remote-code", action="store_true", help="run Python code that comes with the model"
    )
    key = argparse.ArgumentParser(add_help=False)
    key.add_argument(
        "--api-key",
        metavar="KEY",
        type=_key,
        default=os.environ.get("STREAMSVC_API_KEY"),
        help="default: $STREAMSVC_API_KEY",
    )

    top = argparse.ArgumentParser(
        prog="streamsvc", description="Typed token streams from open-weight models."
    )
    commands = top.add_subparsers(dest="command", required=True)

    _add_serving(commands.add_parser("serve", parents=[model, key], help="serve a model", allow_abbrev=False))

    chat = commands.add_parser(
        "chat", parents=[key], help="talk to a running server", allow_abbrev=False
    ).add_argument
    chat("--url", default="ws://127.0.0.1:8000", help="default: %(default)s")
    chat("--system", metavar="TEXT", help="a system message")
    chat("--tools", metavar="FILE", help="a JSON list of tools; you type each call's result")

    inspect = commands.add_parser(
        "inspect", parents=[model], help="show a request's prompt, token by token", allow_abbrev=False
    )
    inspect.add_argument("request", metavar="REQUEST.json", help="a request body, or - for standard input")
    return top
