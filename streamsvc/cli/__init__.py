"""The `streamsvc` command: its options, and how its errors end it."""

import argparse
import logging
import os
import re
import sys
from importlib import import_module
from typing import get_args

from streamsvc.engine.messages import Device, DType
from streamsvc.engine.upstream import DEFAULT_TIMEOUT, UpstreamKind
from streamsvc.protocol.errors import LoadError, RequestError
from streamsvc.protocol.openai import ReasoningField


def _byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500000000, 500MB or 2GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _parser() -> argparse.ArgumentParser:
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
        default=os.environ.get("STREAMSVC_API_KEY"),
        help="default: $STREAMSVC_API_KEY",
    )

    parser = argparse.ArgumentParser(
        prog="streamsvc", description="Typed token streams from open-weight models."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser(
        "serve", parents=[model, key], help="serve a model", allow_abbrev=False
    ).add_argument
    serve("--host", default="127.0.0.1", help="default: %(default)s")
    serve("--port", type=_port, default=8000, help="default: %(default)s")
    serve("--device", choices=get_args(Device), default="auto")
    serve("--dtype", choices=get_args(DType), default="auto", help="default: the checkpoint's")
    serve("--max-model-len", type=int, metavar="N", help="the most tokens in a prompt and its reply")
    serve("--max-running", type=int, metavar="N", help="the most requests in a batch; others wait")
    serve("--kv-cache-size", type=_byte_count, metavar="BYTES", help="such as 2GiB")
    serve("--upstream", metavar="URL", help="a vLLM, SGLang or llama.cpp server to use as the engine")
    serve("--upstream-kind", choices=get_args(UpstreamKind), default="auto")
    serve(
        "--upstream-api-key",
        metavar="KEY",
        default=os.environ.get("STREAMSVC_UPSTREAM_API_KEY"),
        help="default: $STREAMSVC_UPSTREAM_API_KEY",
    )
    serve(
        "--upstream-timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the longest that it may be silent (default: %(default)g)",
    )
    serve("--served-model-name", metavar="NAME", help="default: MODEL")
    serve(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let its pages use the server; repeatable",
    )
    serve(
        "--reasoning-field",
        choices=get_args(ReasoningField),
        default="reasoning_content",
        help="the name of reasoning in OpenAI's responses (default: %(default)s)",
    )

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
    return parser


def _do_without_torch() -> None:
    """Only the engine's process needs it, but transformers loads it if it can: two seconds and 200 MB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main() -> None:
    args = _parser().parse_args()
    _do_without_torch()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("streamsvc").setLevel(logging.INFO)
    try:
        import_module(f"streamsvc.cli.{args.command}").run(args)  # `chat` starts without the server's imports
    except BrokenPipeError:
        os._exit(141)  # as under `| head`: flushing at exit would fail again
    except (LoadError, RequestError, OSError) as error:
        sys.exit(f"streamsvc: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
