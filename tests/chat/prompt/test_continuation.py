"""When a request reuses the ids of the stored turn before it, and when it is rendered from the start."""

import pytest

from streamsvc.backends.interface import Output
from tests.chat.outputs import CALLERS, STOP, THINK, answer
from tests.chat.prompt.chained import CALL_STOP, ChainedConversation
from tests.families import FORMATS, WITHOUT_TOOLS, only, system, tool, user

with_tools = only(
    *(name for name, format in FORMATS.items() if format in CALLERS and name not in WITHOUT_TOOLS)
)


@with_tools
@pytest.mark.parametrize("thinking", [None, True, False])
async def test_a_tool_loop_keeps_every_id_and_encodes_only_what_is_new(family, thinking):
    chain = ChainedConversation(family, enable_thinking=thinking)
    hostile = "".join(sorted(family.control)[:60])
    await chain.turn([system("Be kind."), user("Weather?")], chain.call_output("Look." if thinking else ""))
    for text in ("fine", hostile, " wet\n"):
        assert [call.complete for call in chain.reply.tool_calls] == [True]
        assert await chain.turn(chain.results(text), chain.call_output("Again." if thinking else ""))
        unchained = family.marked(await chain.unchained_ids())
        assert unchained.endswith(chain.new_text) and text.strip()[:2] in chain.new_text
        stop = f"⟦{CALL_STOP[family.format]}⟧"
        assert chain.new_text.startswith(stop) and not unchained.removesuffix(chain.new_text).endswith(stop)


@with_tools
async def test_text_beside_a_call_and_parallel_calls(family):
    chain = ChainedConversation(family)
    format = family.format
    preambles = {
        "harmony": "⟦<|channel|>⟧commentary⟦<|message|>⟧One moment.⟦<|end|>⟧⟦<|start|>⟧assistant",
        "llama3": "",
    }
    times = 1 if format in ("harmony", "llama3") else 2
    await chain.turn(
        [user("Weather?")], preambles.get(format, "One moment.") + chain.call_output(times=times)
    )
    results = chain.results()
    assert len(results) == times
    assert await chain.turn(results, chain.call_output())
    assert chain.new_text.count("fine") == times and "moment" not in chain.new_text


@with_tools
@pytest.mark.parametrize("change", ["tools", "instructions", "cut", "stop token"])
async def test_ids_are_not_reused_after_a_change(family, change):
    chain = ChainedConversation(family)
    call_stop_id = family.control[CALL_STOP[family.format]]
    other_stops = family.controls(sorted(family.codec.stop_ids - {call_stop_id}))
    output = chain.call_output()
    if change == "stop token" and other_stops:
        output = chain.call_output(stop=other_stops[0])
    elif change in ("stop token", "cut"):
        output, _, _ = output.rpartition("⟦")  # no stop token at all
    await chain.turn([system("Be kind."), user("Hi")], output)

    changes = {
        "tools": {"tools": [tool(), tool("b")]},
        "instructions": {"first_message": system("Be brief.")},
    }
    assert not await chain.turn(chain.results(), chain.call_output(), **changes.get(change, {}))


@only("qwen3", "qwen3.5", "gemma4", "glm", "gpt-oss", "tiny-harmony", "tiny-deepseek", "tiny-gemma4")
async def test_reasoning_that_the_template_drops_after_a_user_message_is_dropped(family):
    chain = ChainedConversation(family, enable_thinking=True)
    format = family.format
    stop = {"glm": "<|user|>", "gemma4": "<turn|>"}.get(format, STOP[format])
    await chain.turn([user("Hi")], THINK[format].format("Secret.") + answer(family, f"Hello⟦{stop}⟧"))
    assert (chain.reply.reasoning, chain.reply.content) == ("Secret.", "Hello")
    assert not await chain.turn([user("And?")], "")
    assert "⟦<|return|>⟧" not in family.marked(chain.prompt_ids)


@only("tiny-plain", "tiny-qwen3", "tiny-llama3", "llama3.1", "qwen3")
async def test_a_user_message_continues_from_an_answer_that_the_template_keeps(family):
    chain = ChainedConversation(family, tools=[])
    stop = "<|eot_id|>" if family.format == "llama3" else "<|im_end|>"
    await chain.turn([user("Hi")], f"Hello⟦{stop}⟧")
    assert await chain.turn([user("And?")], f"No⟦{stop}⟧")
    assert family.marked(chain.prompt_ids) == family.marked(await chain.unchained_ids())


@only("tiny-qwen3")
async def test_ids_that_an_upstream_lost_are_not_stored(family):
    chain = ChainedConversation(family)
    ids = family.ids(chain.call_output())

    def submit(job, receive):
        receive(Output(ids, "stop", count_if_ids_lost=99))  # more ids than it delivers
        return lambda: None

    chain.pipeline.backend.submit = submit
    generation = await chain.pipeline.accept({"messages": [user("Hi")], "tools": [tool()]})
    reply = await generation.reply()
    assert generation.stored_turn(reply.message).ids == []


@only("tiny-qwen3")
async def test_a_reply_that_the_client_began_is_stored_whole(family):
    chain = ChainedConversation(family)
    await chain.turn(
        [user("Hi"), {"role": "assistant", "content": "Hel"}], "lo⟦<|im_end|>⟧", continue_final_message=True
    )
    assert chain.stored_turn.messages == [user("Hi"), {"role": "assistant", "content": "Hello"}]
    assert chain.stored_turn.ids == []
