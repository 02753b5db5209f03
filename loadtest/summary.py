"""Reduces what the load generator observed in one run to the `Run` that is saved. `rounds` calls it."""

import math
from collections import Counter
from itertools import pairwise

from loadtest.load import Load, Observations
from loadtest.results import GoodputTarget, Latency, Run
from loadtest.transcript import Transcript

# Above either of these, the figures may show the generator's limit and not the server's.
_MAX_GENERATOR_CPU = 0.8
_MAX_GENERATOR_LAG_SECONDS = 0.025


def summarise(server: str, load: Load, observed: Observations, target: GoodputTarget) -> Run:
    succeeded = [request for request in observed.transcripts if not request.error]
    gaps = (after - before for request in succeeded for before, after in pairwise(request.delta_times))
    return Run(
        server=server,
        load=load,
        seconds=observed.seconds,
        requests=len(observed.transcripts),
        errors=Counter(request.error for request in observed.transcripts if request.error),
        prompt_tokens=sum(request.prompt_tokens for request in succeeded),
        cached_tokens=sum(request.cached_tokens for request in succeeded),
        output_tokens=sum(request.output_tokens for request in succeeded),
        good_requests=sum(1 for request in succeeded if _meets_target(request, target)),
        first_token=Latency.of(_first_token_time(request) - request.start for request in succeeded),
        between_tokens=Latency.of(gaps),
        end_to_end=Latency.of(request.end - request.start for request in succeeded if request.end),
        warnings=_warnings(load, observed),
    )


def _meets_target(request: Transcript, target: GoodputTarget) -> bool:
    first_token_time = _first_token_time(request)
    first_token_seconds = first_token_time - request.start
    decode_seconds = (request.end or math.inf) - first_token_time
    per_token_seconds = decode_seconds / max(request.output_tokens - 1, 1)
    return first_token_seconds * 1e3 <= target.first_token and per_token_seconds * 1e3 <= target.per_token


def _first_token_time(request: Transcript) -> float:
    """For a reply with no deltas at all, this is the time of its end."""
    if request.delta_times:
        return request.delta_times[0]
    return request.end or math.inf


def _warnings(load: Load, observed: Observations) -> list[str]:
    warnings = []
    if observed.generator_cpu > _MAX_GENERATOR_CPU or observed.generator_lag > _MAX_GENERATOR_LAG_SECONDS:
        warnings.append(
            f"the generator may be the bottleneck: it used {observed.generator_cpu:.0%} of a core,"
            f" and ran {observed.generator_lag * 1e3:.0f} ms late at p95"
        )
    if len(observed.transcripts) < load.conversations:
        warnings.append(f"the time limit came after {len(observed.transcripts)} requests")
    return warnings
