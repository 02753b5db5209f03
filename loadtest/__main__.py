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
from typing import NamedTuple, TypeVar, get_args

import msgspec
import uvloop

from loadtest import report
from loadtest.load import Load
from loadtest.plot import plot
from loadtest.results import GoodputTarget, Results, describe_machine
from loadtest.rounds import Unreachable, run_rounds
from loadtest.workloads import Workload, WorkloadKind
from streamsvc.protocol.request import Json

Number = TypeVar("Number", int, float)

_SERVER_ARGUMENT = re.compile(
    r"(?:(?P<name>[^=/]+)=)?(?P<scheme>(?:http|ws)s?://)(?P<credentials>[^/]*@)?(?P<location>[^/].*)"
)

# The size of a run, if `--requests` is not given.
_CONVERSATIONS_PER_STREAM = 2
_ARRIVAL_SECONDS = 20


class _NamedUrl(NamedTuple):
    name: str
    url: str


def _positive(convert: Callable[[str], Number]) -> Callable[[str], Number]:
    def positive(text: str) -> Number:  # argparse quotes this name: "invalid positive value"
        value = convert(text)
        if not 0 < value < math.inf:
            raise ValueError
        return value

    return positive


_positive_int = _positive(int)
_positive_float = _positive(float)


def _named_url(text: str) -> _NamedUrl:
    match = _SERVER_ARGUMENT.fullmatch(text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL that starts with ws:// or http://")
    # The name is saved with the results, so the default one leaves out any password.
    name = match["name"] or match["scheme"] + match["location"]
    return _NamedUrl(name, url=text[match.start("scheme") :])


def _json_object(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"not a JSON object: {error}") from None


def _writable_path(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {text}")
    return path


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--html", type=_writable_path, metavar="FILE", help="write a report with plots")
    add("--svg", type=_writable_path, metavar="FILE", help="write one plot: time between tokens")


def _add_load_options(parser: argparse.ArgumentParser) -> None:
    loops = parser.add_mutually_exclusive_group()
    loops.add_argument(
        "--streams",
        type=_positive_int,
        nargs="+",
        default=[1, 4, 16],
        metavar="N",
        help="closed loops (1 4 16)",
    )
    loops.add_argument(
        "--rate", type=_positive_float, nargs="+", metavar="R", help="open loops: Poisson arrivals a second"
    )
    add = parser.add_argument
    add(
        "--requests",
        type=_positive_int,
        metavar="N",
        help="conversations a run (2 a stream, or 20 seconds' arrivals)",
    )
    add("--seconds", type=_positive_float, default=120, metavar="S", help="start no request after this (120)")
    add(
        "--timeout", type=_positive_float, default=120, metavar="S", help="give a request up after this (120)"
    )


def _add_workload_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", choices=get_args(WorkloadKind), default="fixed")
    add("--prompt-tokens", type=_positive_int, default=128, metavar="N", help="(128)")
    add("--output-tokens", type=_positive_int, default=128, metavar="N", help="(128)")
    add("--turns", type=_positive_int, default=4, metavar="N", help="of each agent (4)")
    add("--fields", type=_json_object, default={}, metavar="JSON", help='for every request: {"top_p": 0.9}')
    add("--seed", type=int, help="repeats a workload, which the server may then have cached (random)")


def _add_measuring_options(parser: argparse.ArgumentParser, *, servers: int, rounds: int) -> None:
    """The options of `run` and `compare`, which differ only in the number of servers and of rounds."""
    add = parser.add_argument
    _add_report_options(parser)
    add("--json", type=_writable_path, metavar="FILE", help="save the results")
    _add_load_options(parser)
    _add_workload_options(parser)
    add("--first-token-ms", type=_positive_float, default=1000, metavar="MS", help="goodput's target (1000)")
    add("--per-token-ms", type=_positive_float, default=100, metavar="MS", help="goodput's target (100)")
    add("--api-key", metavar="KEY", help="sent to every URL")
    add("servers", type=_named_url, nargs=servers, metavar="URL")
    add("--rounds", type=_positive_int, default=rounds, metavar="N", help=f"({rounds})")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m loadtest", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_measuring_options(commands.add_parser("run", help="measure a server"), servers=1, rounds=1)
    _add_measuring_options(commands.add_parser("compare", help="alternate two"), servers=2, rounds=5)
    report_command = commands.add_parser("report", help="show saved results")
    _add_report_options(report_command)
    report_command.add_argument("file", type=Path)
    return parser


def _loads(args: argparse.Namespace) -> list[Load]:
    time_limits = {"seconds": args.seconds, "timeout": args.timeout}
    if args.rate:
        return [
            Load(args.requests or math.ceil(_ARRIVAL_SECONDS * rate), rate=rate, **time_limits)
            for rate in sorted(set(args.rate))
        ]
    if args.requests and args.requests < max(args.streams):
        sys.exit(f"loadtest: {args.requests} requests can't fill {max(args.streams)} streams")
    return [
        Load(args.requests or _CONVERSATIONS_PER_STREAM * streams, streams=streams, **time_limits)
        for streams in sorted(set(args.streams))
    ]


def _measure(args: argparse.Namespace) -> Results:
    urls_by_name = dict(args.servers)
    if len(urls_by_name) < len(args.servers):
        sys.exit("loadtest: the two servers need different names; write NAME=URL")
    results = Results(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=describe_machine(),
        seed=secrets.randbelow(10**9) if args.seed is None else args.seed,
        workload=Workload(args.workload, args.prompt_tokens, args.output_tokens, args.turns, args.fields),
        target=GoodputTarget(args.first_token_ms, args.per_token_ms),
        runs=[],
    )
    try:
        uvloop.run(run_rounds(results, urls_by_name, _loads(args), args.rounds, args.api_key))
    except Unreachable as error:
        sys.exit(f"loadtest: {error}")
    except KeyboardInterrupt:
        print("Interrupted. These are the runs that had ended.", file=sys.stderr)
    if args.json:
        results.save(args.json)
    return results


def _read_results(path: Path) -> Results:
    try:
        return Results.read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"loadtest: can't read {path}: {error}")


def main() -> None:
    args = _parser().parse_args()
    results = _read_results(args.file) if args.command == "report" else _measure(args)
    if args.html:
        args.html.write_text(report.html(results), encoding="utf-8")
    if args.svg:
        args.svg.write_text(plot(results, "between_tokens", "p50"), encoding="utf-8")
    report.show(results)
    if any(run.errors for run in results.runs):
        sys.exit(1)


if __name__ == "__main__":
    main()
