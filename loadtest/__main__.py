"""Load tests for streamsvc, and for any server with OpenAI's API.

A URL is `ws://HOST:PORT` for streamsvc's WebSocket, `http://HOST:PORT/v1/stream` for its SSE, or
`http://HOST:PORT/v1` for chat completions. `NAME=URL` names it in the results.
"""

import argparse
import math
import os
import re
import secrets
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar, get_args

import msgspec
import uvloop

from loadtest import report
from loadtest.load import Load
from loadtest.plot import plot
from loadtest.results import Results, Target, this_machine
from loadtest.rounds import Unreachable, measure
from loadtest.workloads import Kind, Workload
from streamsvc.protocol.request import Json

N = TypeVar("N", int, float)


def _positive(kind: Callable[[str], N]) -> Callable[[str], N]:
    def positive(text: str) -> N:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError
        return value

    return positive


def _server(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"(?:([^=/]+)=)?((?:http|ws)s?://)(?:[^/]*@)?([^/].*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL that starts with ws:// or http://")
    return found[1] or found[2] + found[3], text[found.start(2) :]  # a password stays out of the results


def _json_object(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"not a JSON object: {error}") from None


def _new_file(text: str) -> Path:
    if (path := Path(text)).is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {text}")
    return path


def _parser() -> argparse.ArgumentParser:
    count, amount = _positive(int), _positive(float)
    files = argparse.ArgumentParser(add_help=False)
    files.add_argument("--html", type=_new_file, metavar="FILE", help="write a report with plots")
    files.add_argument("--svg", type=_new_file, metavar="FILE", help="write one plot: time between tokens")

    test = argparse.ArgumentParser(add_help=False, parents=[files])
    add, loop = test.add_argument, test.add_mutually_exclusive_group().add_argument
    add("--json", type=_new_file, metavar="FILE", help="save the results")
    loop("--streams", type=count, nargs="+", default=[1, 4, 16], metavar="N", help="closed loops (1 4 16)")
    loop("--rate", type=amount, nargs="+", metavar="R", help="open loops: Poisson arrivals a second")
    add(
        "--requests",
        type=count,
        metavar="N",
        help="conversations a run (2 a stream, or 20 seconds' arrivals)",
    )
    add("--seconds", type=amount, default=120, metavar="S", help="start no request after this (120)")
    add("--timeout", type=amount, default=120, metavar="S", help="give a request up after this (120)")
    add("--workload", choices=get_args(Kind), default="fixed")
    add("--prompt-tokens", type=count, default=128, metavar="N", help="(128)")
    add("--output-tokens", type=count, default=128, metavar="N", help="(128)")
    add("--turns", type=count, default=4, metavar="N", help="of each agent (4)")
    add("--fields", type=_json_object, default={}, metavar="JSON", help='for every request: {"top_p": 0.9}')
    add("--seed", type=int, help="repeats a workload, which the server may then have cached (random)")
    add("--first-token-ms", type=amount, default=1000, metavar="MS", help="goodput's target (1000)")
    add("--per-token-ms", type=amount, default=100, metavar="MS", help="goodput's target (100)")
    add("--api-key", metavar="KEY", help="sent to every URL")

    parser = argparse.ArgumentParser(
        "python -m loadtest", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, servers, rounds, purpose in [
        ("run", 1, 1, "measure a server"),
        ("compare", 2, 5, "alternate two"),
    ]:
        command = commands.add_parser(name, parents=[test], help=purpose)
        command.add_argument("servers", type=_server, nargs=servers, metavar="URL")
        command.add_argument("--rounds", type=count, default=rounds, metavar="N", help=f"({rounds})")
    commands.add_parser("report", parents=[files], help="show saved results").add_argument("file", type=Path)
    return parser


def _loads(args: argparse.Namespace) -> list[Load]:
    bounds = args.seconds, args.timeout
    if args.rate:
        return [Load(args.requests or math.ceil(20 * r), None, r, *bounds) for r in sorted(set(args.rate))]
    if args.requests and args.requests < max(args.streams):
        sys.exit(f"loadtest: {args.requests} requests can't fill {max(args.streams)} streams")
    return [Load(args.requests or 2 * n, n, None, *bounds) for n in sorted(set(args.streams))]


def _test(args: argparse.Namespace) -> Results:
    if len(urls := dict(args.servers)) < len(args.servers):
        sys.exit("loadtest: the two servers need different names; write NAME=URL")
    results = Results(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=this_machine(),
        seed=secrets.randbelow(10**9) if args.seed is None else args.seed,
        workload=Workload(args.workload, args.prompt_tokens, args.output_tokens, args.turns, args.fields),
        target=Target(args.first_token_ms, args.per_token_ms),
        runs=[],
    )
    try:
        uvloop.run(measure(results, urls, _loads(args), args.rounds, args.api_key))
    except Unreachable as error:
        sys.exit(f"loadtest: {error}")
    except KeyboardInterrupt:
        print("Interrupted. These are the runs that had ended.", file=sys.stderr)
    if args.json:
        results.save(args.json)
    return results


def _read(path: Path) -> Results:
    try:
        return Results.read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"loadtest: can't read {path}: {error}")


def main() -> None:
    args = _parser().parse_args()
    results = _read(args.file) if args.command == "report" else _test(args)
    if args.html:
        args.html.write_text(report.html(results), encoding="utf-8")
    if args.svg:
        args.svg.write_text(plot(results, "between_tokens", "p50"), encoding="utf-8")
    report.show(results)
    sys.exit(any(run.errors for run in results.runs))


if __name__ == "__main__":
    main()
