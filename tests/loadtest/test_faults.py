"""Short forms of the fault runs, and the ways in which a server or its engine ends, on real processes."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from websockets.asyncio.client import connect

from loadtest.faults import kills, soak
from loadtest.servers import start
from streamsvc import Client, RequestError
from tests.server.serving import eventually, generate, until_end
from tests.trained import GREETING

LIMITS = "--max-running", "4", "--max-queue", "16", "--engine-timeout", "10"


def serve(folder, *options):
    return start("streamsvc", "serve", str(folder), *options)


def is_gone(pid):
    """A zombie counts as gone."""
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().split()[2] == "Z"
    except OSError:
        return True


@pytest.fixture(scope="module")
def server(trained_folder):
    with serve(trained_folder, *LIMITS) as server:
        yield server


async def test_overload_with_misbehaving_clients(server):
    findings = await soak.run(server, 2, seed=0)
    assert set(findings.problems) <= {"memory grew"}  # two seconds are too few to judge memory by
    assert findings.figures["whole"] > 0
    assert findings.figures["half sent"] > 0


async def test_no_extreme_value_harms_its_batch(server):
    huge = {"type": "json_object", "schema": {"type": "object", "title": 10**30}}
    extremes = [
        {"temperature": 1e-40},
        {"temperature": 100, "top_p": 1e-300, "top_k": 10**30, "seed": -(10**40)},
        {"temperature": 1e-5, "repetition_penalty": 0.01, "logit_bias": {"5": 100}, "min_p": 1},
        {"temperature": 1, "top_p": 0, "frequency_penalty": -2, "repetition_penalty": 100},
        {"thinking_budget": 10**30, "response_format": huge},
    ]
    async with Client(server.address) as client:
        replies = (client.chat(GREETING, max_tokens=40, **fields) for fields in [{}, *extremes, {}])
        first, coldest, *_, last = await asyncio.gather(*replies)
    assert first.content == coldest.content == last.content == "Hello. It is sunny."


async def test_salts_keep_prefix_caches_apart(server):
    async with Client(server.address) as client:
        chat = [{"role": "user", "content": "Hello " * 40}]
        replies = [await client.chat(chat, max_tokens=1, cache_salt=salt) for salt in ("a", "b", None, "a")]
    assert [reply.usage.cached_tokens > 0 for reply in replies] == [False, False, False, True]


async def test_a_killed_engine_fails_its_requests_and_comes_back(server):
    assert (await kills.run(server, 1)).problems == []


async def test_a_hung_engine_is_replaced_and_a_killed_front_end_takes_its_engine_along(trained_folder):
    with serve(trained_folder, "--engine-timeout", "2") as server:
        (hung,) = server.children()
        os.kill(hung, signal.SIGSTOP)
        async with Client(server.address) as client:
            with pytest.raises(RequestError, match="the engine hung for 2 s"):
                await client.chat(GREETING)
        assert not await server.is_healthy()
        await eventually(lambda: is_gone(hung) and set(server.children()) - {hung})
        (engine,) = server.children()
        os.kill(server.pid, signal.SIGKILL)
        await eventually(lambda: is_gone(engine))


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["once", "twice"])
async def test_a_signal_drains_and_a_second_stops_at_once(trained_folder, signals):
    once = len(signals) == 1
    with serve(trained_folder, "--drain-timeout", "1" if once else "3600") as server:
        (engine,) = server.children()
        async with connect(f"ws://{server.address}/v1/stream") as socket:
            os.kill(engine, signal.SIGSTOP)  # so that the request is sure to outlast the deadline
            await socket.send(generate())
            await socket.recv()
            for number in signals:
                assert not is_gone(server.pid)
                os.kill(server.pid, number)
                while await server.is_healthy():
                    pass
            if once:
                assert (await until_end(socket))[-1]["message"] == "the service is shutting down"
            else:
                os.kill(engine, signal.SIGCONT)
            await socket.wait_closed()
        assert socket.close_code == (1001 if once else 1006)
        await eventually(lambda: is_gone(server.pid) and is_gone(engine))
