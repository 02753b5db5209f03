"""Bounded fault runs. Each starts its own server, prints its figures, and exits with 1 if a check fails."""

import argparse
import sys

import uvloop

from loadtest.faults import kills, scaling, soak, stalls
from loadtest.faults.findings import Findings
from loadtest.servers import SMOLLM, start

# A small batch, queue and cache, so that a modest load causes refusals and preemptions.
_TIGHT_LIMITS = (
    "--max-running",
    "8",
    "--max-queue",
    "24",
    "--max-model-len",
    "512",
    "--kv-cache-size",
    "16MB",
)


def _run(args: argparse.Namespace) -> Findings:
    if args.run == "scaling":
        return scaling.run(args.model)
    if args.run == "stalls":
        with start("loadtest.scripted", args.model) as server:
            return uvloop.run(stalls.run(server))
    with start("streamsvc", "serve", args.model, *_TIGHT_LIMITS) as server:
        if args.run == "soak":
            return uvloop.run(soak.run(server, args.seconds, args.seed))
        return uvloop.run(kills.run(server, args.kills))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.faults", description=__doc__)
    parser.add_argument("run", choices=["soak", "kills", "stalls", "scaling"])
    parser.add_argument("model", nargs="?", default=SMOLLM, metavar="MODEL")
    parser.add_argument("--seconds", type=float, default=600, help="of the soak (600)")
    parser.add_argument("--kills", type=int, default=20, help="(20)")
    parser.add_argument("--seed", type=int, default=0)
    findings = _run(parser.parse_args())
    for name, figure in findings.figures.items():
        print(f"{name}: {figure}")
    if findings.problems:
        sys.exit("FAILED: " + "; ".join(findings.problems))


if __name__ == "__main__":
    main()
