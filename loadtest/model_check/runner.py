"""Runs the checks side by side, and gives each a verdict."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp

from loadtest.model_check import calls, literals, loops, thinking
from loadtest.model_check.session import CheckSession, conversation
from loadtest.model_check.tools import TOOLS
from loadtest.model_check.verdicts import Finding, Result, Verdict
from streamsvc.protocol.errors import RequestError

Check = Callable[[CheckSession], Awaitable[str]]

CHECKS: dict[str, Check] = {
    "thinking on": thinking.thinking_on,
    "thinking off": thinking.thinking_off,
    "thinking budget": thinking.thinking_budget,
    "schema after reasoning": thinking.schema_after_reasoning,
    "tool loop, resent": loops.resent_loop,
    "tool loop, chained": loops.chained_loop,
    "parallel calls": calls.parallel_calls,
    "tool_choice none": calls.tool_choice_none,
    "tool_choice required": calls.tool_choice_required,
    "tool_choice named": calls.tool_choice_named,
    "literals in the prompt": literals.literals_in_prompt,
    "literal quoted back": literals.literal_quoted_back,
}

_TIMEOUT_SECONDS = 1800  # for one check, while the others share the engine
_NOT_APPLICABLE_CODES = ("tools_not_supported", "context_length_exceeded")
_CONNECTION_ERRORS = (ConnectionError, aiohttp.ClientError)


async def run_checks(
    session: CheckSession, concurrency: int, on_result: Callable[[Result], None]
) -> list[Result]:
    """The results are in the order of `CHECKS`. `on_result` gets each as soon as it is known."""
    await _warm_up(session)
    slots = asyncio.Semaphore(concurrency)

    async def run_in_turn(name: str) -> Result:
        async with slots:
            result = await run_check(session, name)
        on_result(result)
        return result

    return await asyncio.gather(*(run_in_turn(name) for name in CHECKS))


async def run_check(session: CheckSession, name: str) -> Result:
    started = time.monotonic()
    verdict, evidence = await _judge(session, CHECKS[name])
    if verdict is Verdict.MODEL and not session.reports_ids:
        verdict = Verdict.UNCLEAR
        evidence += " (the engine reports no ids)"
    return Result(name, verdict, evidence, time.monotonic() - started)


async def _judge(session: CheckSession, check: Check) -> tuple[Verdict, str]:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return Verdict.PASSED, await check(session)
    except Finding as finding:
        return finding.verdict, str(finding)
    except RequestError as error:
        if error.code in _NOT_APPLICABLE_CODES or session.is_upstream_refusal(error):
            return Verdict.SKIPPED, error.message
        return Verdict.OURS, f"{error.code}: {error.message}"
    except TimeoutError:
        return Verdict.OURS, f"no end after {_TIMEOUT_SECONDS} seconds"
    except _CONNECTION_ERRORS as error:
        return Verdict.OURS, f"the connection failed: {error}"


async def _warm_up(session: CheckSession) -> None:
    """Puts the tools in the prefix cache. Checks that start together would each compute them otherwise."""
    with suppress(Finding, RequestError, TimeoutError, *_CONNECTION_ERRORS):  # the checks will report these
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await session.ask(conversation("Hi"), tools=TOOLS, max_tokens=1)
