"""The instrument must count right, and must notice a server that breaks the rules."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from loadtest import report
from loadtest.drivers import connect
from loadtest.load import Generator, Load, Observed, arrivals
from loadtest.results import Latency, Results, Target, ratio, summarise, tokens_a_second
from loadtest.servers import start
from loadtest.transcript import Fault, Transcript
from loadtest.workloads import Workload
from streamsvc import ChatCodec, Content, Done, Start, ToolArgs, ToolCall, ToolEnd, Usage
from tests.families import Family
from tests.server.serving import eventually, serving

URLS = ["ws://127.0.0.1:{}", "http://127.0.0.1:{}/v1/stream", "http://127.0.0.1:{}/v1/"]
SAVED_BY_VERSION_1 = Path(__file__).with_name("results-version-1.json")


async def observe(url, load, **workload):
    async with connect(url) as send:
        return await Generator(send, Workload(**workload), lambda _: None).run(load, "seed")


@pytest.mark.parametrize("url", URLS)
async def test_tokens_are_counted_from_usage_though_deltas_merge(url):
    call = '⟦<tool_call>⟧{"name": "f", "arguments": {"a": 1}}⟦</tool_call>⟧'
    async with serving(call + "Hello " * 99, chunk=999) as server:
        load = Load(conversations=6, streams=3)
        run = summarise("s", load, await observe(url.format(server.port), load, output_tokens=70), Target())
    assert (run.requests, run.errors, run.output_tokens) == (6, {}, 420)
    assert run.prompt_tokens == sum(len(job.prompt) for job in server.backend.jobs)


@pytest.mark.parametrize(
    ("url", "refusal"), [*zip(URLS, ["context_length_exceeded", "HTTP 400", "HTTP 400"], strict=True)]
)
async def test_errors_are_counted_by_kind(url, refusal):
    async with serving("a", hold=True, max_model_len=200) as server:
        url = url.format(server.port)
        refused = await observe(url, Load(1, 1), prompt_tokens=500)
        stuck = await observe(url, Load(10**9, 1, seconds=0.01, timeout=0.2), prompt_tokens=2)
        await eventually(lambda: not server.backend.running)
    gone = await observe(url, Load(1, 1))
    errors = [request.error for seen in (refused, stuck, gone) for request in seen.transcripts]
    assert errors == [refusal, "timeout", "connection"]


async def test_an_open_loop_keeps_its_schedule_whatever_the_server_does():
    load, ready = Load(conversations=20, rate=500), asyncio.Event()
    sent = []

    async def send(body, transcript):
        sent.append(transcript.start)
        if len(sent) == 20:
            ready.set()
        await ready.wait()

    await Generator(send, Workload(), lambda _: None).run(load, "s")
    assert [due - sent[0] for due in sent] == pytest.approx(list(arrivals(load, "s"))[:20], abs=1e-6)
    assert len(list(arrivals(load, "s"))) == pytest.approx(500 * load.seconds, rel=0.02)


def test_workloads(smollm):
    def firsts(kind, seed="a"):
        return [next(Workload(kind).conversation(seed, n, template_tokens=14)) for n in range(40)]

    codec = ChatCodec(smollm)
    fixed, mixed, agents = (
        [codec.encode(r["messages"]).ids for r in firsts(k)] for k in ("fixed", "mixed", "agent")
    )
    assert firsts("mixed") == firsts("mixed") != firsts("mixed", "b")
    assert {len(ids) for ids in fixed} <= {128, 129, 130} and len({tuple(ids[:8]) for ids in fixed}) == 40
    assert 32 <= min(map(len, mixed)) < 64 and 256 < max(map(len, mixed)) <= 514
    assert len({tuple(ids[:110]) for ids in agents}) == 1 and len(set(map(tuple, agents))) == 40
    talk = Workload("agent", turns=2).conversation("a", 0, 0)
    assert [*next(talk)["messages"], {"role": "assistant", "content": "Hm."}] == talk.send("Hm.")["messages"][
        :-1
    ]


START, DONE = Start("a", 0, "m", 1), Done("a", 1, "stop", Usage(1, 1, 0, 0))


def choice(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("stream", "kind"),
    [
        ([START, Content("a", 2, "x")], "out of order"),
        ([Content("a", 0, "x")], "out of order"),
        ([START, ToolArgs("a", 1, 0, "{}")], "out of order"),
        ([START, DONE, DONE], "after the end"),
        ([START, ToolCall("a", 1, 0, "c", "f"), ToolArgs("a", 2, 0, "{"), ToolEnd("a", 3, 0)], "don't parse"),
        ([choice(content="x"), None], "no ending"),
        ([choice("stop"), None], "no usage"),
        ([choice("stop"), choice(content="x")], "after the end"),
        ([choice(tool_calls=[{"index": 1}])], "out of order"),
        ([choice("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "[]"}}])], "don't parse"),
        ([{"error": {"code": 500}}], "mid-stream"),
    ],
)
def test_a_stream_that_breaks_a_rule_is_a_fault(stream, kind):
    transcript = Transcript(0)
    read = transcript.chunk if isinstance(stream[0], dict) else transcript.frame
    for item in stream[:-1]:
        read(item)
    with pytest.raises(Fault, match=kind):
        read(stream[-1])


def test_the_figures():
    assert Latency.of(n / 1000 for n in range(200, 0, -1)) == Latency(100, 190, 198, 200)
    quick = Transcript(0, [0.5, 0.6], end=1.0, output_tokens=11)
    late, slow = Transcript(0, [1.5], end=1.5, output_tokens=1), Transcript(0, [0.1], end=2, output_tokens=8)
    failed = Transcript(0, [0.1], output_tokens=99, error="timeout")
    run = summarise("s", Load(4, 4), Observed([quick, late, slow, failed], 2.0, 0.95, 0), Target(1000, 100))
    assert (tokens_a_second(run), run.good_requests, run.errors) == (10, 1, {"timeout": 1})
    assert (run.first_token.p50, run.between_tokens.p50, run.end_to_end.max) == (500, 100, 2000)
    assert "the generator may be the bottleneck" in run.warnings[0]
    assert ratio([2, 9, 4], [1, 3, 4], float) == (2, 1, 3)


def loadtest(*arguments):
    return subprocess.run([sys.executable, "-m", "loadtest", *arguments], capture_output=True, text=True)


def test_compare_saves_results_and_a_report_in_which_names_stay_text(tmp_path):
    name, saved, page = "<script>[b]", tmp_path / "r.json", tmp_path / "r.html"
    with start("loadtest.scripted", str(Family("tiny-qwen3").folder), "--step-ms", "1") as server:
        servers = f"{name}=ws://{server.address}", f"http://me:secret@{server.address}/v1"
        options = ["--streams", "1", "3", "--rounds", "2", "--output-tokens", "5", "--workload", "agent"]
        done = loadtest("compare", *servers, *options, "--json", saved, "--html", page)
    assert done.returncode == 0 and f"{name} over http://127" in done.stdout, done.stderr
    results, html = Results.read(saved), page.read_text()
    assert [run.server == name for run in results.runs] == [True, False] * 2 + [False, True] * 2
    assert [run.output_tokens for run in results.runs[:4]] == [40, 40, 120, 120]
    assert "<script>" not in html and "secret" not in html + saved.read_text()
    assert len(ElementTree.fromstring(html[html.rindex("<svg") :]).findall("{*}circle")) == 4
    assert loadtest("report", saved).stdout == done.stdout


def test_saved_results_open(tmp_path):
    assert "over llama.cpp" in report.html(Results.read(SAVED_BY_VERSION_1))
    (tmp_path / "r.json").write_text(json.dumps({"version": 2}))
    assert "is version 2, and this release reads version 1" in loadtest("report", tmp_path / "r.json").stderr


def test_the_gpu_checks_rehearsal_takes_every_measure():
    printed = subprocess.check_output(
        [sys.executable, "-m", "loadtest.benchmarks.gpu_check", "--rehearse"], text=True
    )
    measures = (
        "copies at",
        "copy bandwidth",
        "ms a token",
        "idle",
        "eager",
        "attention",
        "transformers",
    )
    assert [measure for measure in measures if measure not in printed] == []
