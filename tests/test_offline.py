"""`LLM` and `ChatCodec` are the server's pipeline without its socket."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from streamsvc import LLM, Client, LoadError, RequestError, fold
from tests import trained
from tests.chat.outputs import CALL, CALLERS, STOP, THINK, WEATHER, anonymous, summary
from tests.families import having, tool, user
from tests.server.serving import scripted_pipeline, serving


@having(*CALLERS, variants=False)
async def test_offline_websocket_and_folded_replies_are_equal(family, monkeypatch):
    reasoning = "Plan é." if family.format in THINK else ""
    reasoning_block = THINK.get(family.format, "").format(reasoning)
    if family.prompt([user("Hi")]).rstrip().endswith("⟦<think>⟧"):
        reasoning_block = reasoning_block.removeprefix("⟦<think>⟧")
    marked = reasoning_block + CALL[family.format] + f"⟦{STOP[family.format]}⟧"
    request = {"messages": [user("Hi")], "tools": [tool()] if family.takes_tools else []}

    @asynccontextmanager
    async def scripted(options):
        yield scripted_pipeline(marked, family.name, chunk=3)

    monkeypatch.setattr("streamsvc.offline.open_pipeline", scripted)
    with LLM(family.folder) as llm:  # inside a running event loop, as in a notebook
        reply = llm.chat(**request)
        frames = list(llm.stream(**request))
    async with serving(marked, family=family.name) as server, Client(server.url) as client:
        served = await client.chat(**request)

    assert summary(reply) == (reasoning, "", [WEATHER])
    assert reply.token_ids == family.ids(marked)
    assert reply.raw_text == marked.replace("⟦", "").replace("⟧", "")
    parsed = family.codec.parse(family.codec.encode(**request), family.ids(marked))
    assert anonymous(reply) == anonymous(parsed)
    without_offline_fields = replace(reply, token_ids=[], raw_text="")
    assert anonymous(without_offline_fields) == anonymous(fold(frames)) == anonymous(served)


@pytest.fixture(scope="module")
def llm(trained_folder):
    with LLM(trained_folder, max_running=4) as llm:
        yield llm


def test_a_tool_call_through_the_real_engine(llm):
    reply = llm.chat(trained.QUESTION, tools=trained.TOOLS)
    assert summary(reply) == (trained.REASONING, trained.ANSWER, [("get_weather", trained.ARGUMENTS)])
    assert reply.raw_text.startswith("<think>") and reply.raw_text.endswith("</tool_call><|im_end|>")
    assert llm.chat(trained.QUESTION, tools=trained.TOOLS).usage.cached_tokens > 0


def test_a_batch_keeps_its_order_and_shows_progress(llm, capsys):
    conversations = [trained.GREETING, [user("x " * 50)]] * 5
    replies = llm.chat(conversations, max_tokens=40)
    assert [reply.content for reply in replies[::2]] == ["Hello. It is sunny."] * 5
    assert all(reply.usage.prompt_tokens > 60 for reply in replies[1::2])
    assert "10/10" in capsys.readouterr().err
    with pytest.raises(RequestError, match=r"conversation 1: .*role"):
        llm.chat([trained.GREETING, [{"content": "x"}]])


def test_leaving_a_stream_frees_its_place_in_the_batch(llm):
    for _ in range(12):  # more than `max_running`
        for frame in llm.stream(trained.GREETING, ignore_eos=True):
            if frame.type == "reasoning":
                break
    assert llm.chat(trained.GREETING).finish_reason == "stop"


async def test_closing_ends_running_requests_with_an_error(trained_folder):
    llm = await asyncio.to_thread(LLM, trained_folder)
    frames = llm.stream(trained.GREETING, ignore_eos=True)
    next(frames)
    llm.close()
    with pytest.raises(RequestError, match="shutting down"):
        list(frames)
    with pytest.raises(RuntimeError, match="closed"):
        llm.chat(trained.GREETING)


@pytest.mark.parametrize(
    ("options", "cause"), [({"dtype": "int4"}, "dtype"), ({"max_model_len": 10**6}, "model has 16384")]
)
def test_bad_options(trained_folder, options, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(trained_folder, **options)


def test_a_script_needs_no_main_guard_and_no_close(trained_folder, tmp_path):
    script = tmp_path / "script.py"
    program = f"import sys, streamsvc\nprint(streamsvc.LLM(sys.argv[1]).chat({trained.GREETING}).content)"
    script.write_text(program)
    result = subprocess.run(
        [sys.executable, script, trained_folder], capture_output=True, text=True, timeout=200
    )
    assert (result.stdout, result.stderr) == ("Hello. It is sunny.\n", "")


def test_the_client_imports_nothing_heavy():
    check = "import sys; from streamsvc import Client; print({'torch', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
