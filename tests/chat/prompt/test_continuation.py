"""Turns that go on from the ids of the one before."""

import pytest

from streamsvc.backends.interface import Output
from streamsvc.pipeline.core import Pipeline
from tests.chat.outputs import CALL, CALLERS, STOP, THINK, answer
from tests.families import FORMATS, WITHOUT_TOOLS, only, result, system, tool, user
from tests.scripted import ScriptedBackend

CALL_STOP = STOP | {"harmony": "<|call|>"}
with_tools = only(
    *(name for name, format in FORMATS.items() if format in CALLERS and name not in WITHOUT_TOOLS)
)


class Talk:
    def __init__(self, family, **request):
        self.family, self.request, self.past = family, {"tools": [tool()]} | request, None
        self.pipeline = Pipeline("m", family.inner_codec, ScriptedBackend(max_model_len=9999), {})

    async def turn(self, added, marked, *, first=None, **request):
        """Says whether the prompt began with the last turn's ids. The model writes letter by letter."""
        backend, before = self.pipeline.backend, self.past
        messages = (before.messages if before else []) + added
        self.body = self.request | request | {"messages": [first, *messages[1:]] if first else messages}
        generation = await self.pipeline.accept(self.body, previous=before)
        if generation._parser.thinking:  # the prompt has opened the reasoning
            opener, closer = THINK[self.family.format].split("{}")
            marked = marked.removeprefix(opener) if marked.startswith(opener) else closer + marked
        backend.script = self.family.ids(marked, by_letter=True)
        self.reply = await generation.reply()
        self.prompt, self.past = backend.jobs[-1].prompt, generation.stored_turn(self.reply.message)
        kept = bool(before and before.ids) and self.prompt[: len(before.ids)] == before.ids
        self.added = self.family.marked(self.prompt[len(before.ids) - 1 :]) if kept else None
        assert kept or self.prompt == await self.afresh()
        return kept

    async def afresh(self):
        return (await self.pipeline.tokenize(self.body)).ids

    def results(self, text="fine"):
        return [result(text, call.id) for call in self.reply.tool_calls]

    def calling(self, thought="", stop=None, times=1):
        format = self.family.format
        spaced = CALL[format].replace('": ', '":  ')
        return (
            THINK.get(format, "").format(thought) * bool(thought)
            + spaced * times
            + f"⟦{stop or CALL_STOP[format]}⟧"
        )


@with_tools
@pytest.mark.parametrize("thinking", [None, True, False])
async def test_a_tool_loop_keeps_every_id_and_encodes_only_what_is_new(family, thinking):
    talk = Talk(family, enable_thinking=thinking)
    hostile = "".join(sorted(family.control)[:60])
    await talk.turn([system("Be kind."), user("Weather?")], talk.calling("Look." * bool(thinking)))
    for text in ("fine", hostile, " wet\n"):
        assert [call.complete for call in talk.reply.tool_calls] == [True]
        assert await talk.turn(talk.results(text), talk.calling("Again." * bool(thinking)))
        fresh = family.marked(await talk.afresh())
        assert fresh.endswith(talk.added) and text.strip()[:2] in talk.added
        stop = f"⟦{CALL_STOP[family.format]}⟧"
        assert talk.added.startswith(stop) and not fresh.removesuffix(talk.added).endswith(stop)


@with_tools
async def test_text_beside_a_call_and_parallel_calls(family):
    talk, format = Talk(family), family.format
    preface = {
        "harmony": "⟦<|channel|>⟧commentary⟦<|message|>⟧One moment.⟦<|end|>⟧⟦<|start|>⟧assistant",
        "llama3": "",
    }
    times = 1 if format in ("harmony", "llama3") else 2
    await talk.turn([user("Weather?")], preface.get(format, "One moment.") + talk.calling(times=times))
    assert len(results := talk.results()) == times
    assert await talk.turn(results, talk.calling())
    assert talk.added.count("fine") == times and "moment" not in talk.added


@with_tools
@pytest.mark.parametrize("change", ["tools", "instructions", "cut", "stop token"])
async def test_ids_that_cannot_stand_are_rendered_afresh(family, change):
    talk, right = Talk(family), family.control[CALL_STOP[family.format]]
    wrong = family.controls(sorted(family.codec.stop_ids - {right}))
    if change == "stop token" and not wrong:
        wrong = [None]
        change = "cut"
    written = talk.calling(stop=wrong[0] if change == "stop token" else None)
    await talk.turn(
        [system("Be kind."), user("Hi")], written.rpartition("⟦")[0] if change == "cut" else written
    )
    changed = {"tools": {"tools": [tool(), tool("b")]}, "instructions": {"first": system("Be brief.")}}
    assert not await talk.turn(talk.results(), talk.calling(), **changed.get(change, {}))


@only("qwen3", "qwen3.5", "gemma4", "glm", "gpt-oss", "tiny-harmony", "tiny-deepseek", "tiny-gemma4")
async def test_reasoning_that_the_template_drops_after_a_user_message_is_dropped(family):
    talk, format = Talk(family, enable_thinking=True), family.format
    stop = {"glm": "<|user|>", "gemma4": "<turn|>"}.get(format, STOP[format])
    await talk.turn([user("Hi")], THINK[format].format("Secret.") + answer(family, f"Hello⟦{stop}⟧"))
    assert (talk.reply.reasoning, talk.reply.content) == ("Secret.", "Hello")
    assert not await talk.turn([user("And?")], "")
    assert "⟦<|return|>⟧" not in family.marked(talk.prompt)


@only("tiny-plain", "tiny-qwen3", "tiny-llama3", "llama3.1", "qwen3")
async def test_a_user_message_goes_on_from_an_answer_that_the_template_keeps(family):
    talk, stop = Talk(family, tools=[]), "<|eot_id|>" if family.format == "llama3" else "<|im_end|>"
    await talk.turn([user("Hi")], f"Hello⟦{stop}⟧")
    assert await talk.turn([user("And?")], f"No⟦{stop}⟧")
    assert family.marked(talk.prompt) == family.marked(await talk.afresh())


@only("tiny-qwen3")
async def test_ids_that_an_upstream_lost_cannot_stand(family):
    talk = Talk(family)
    ids = family.ids(talk.calling())
    talk.pipeline.backend.submit = lambda job, receive: (
        receive(Output(ids, "stop", generated=99)) or (lambda: None)
    )
    generation = await talk.pipeline.accept({"messages": [user("Hi")], "tools": [tool()]})
    assert generation.stored_turn((await generation.reply()).message).ids == []


@only("tiny-qwen3")
async def test_a_reply_that_the_client_began_is_held_whole(family):
    talk = Talk(family)
    await talk.turn(
        [user("Hi"), {"role": "assistant", "content": "Hel"}], "lo⟦<|im_end|>⟧", continue_final_message=True
    )
    assert talk.past.messages == [user("Hi"), {"role": "assistant", "content": "Hello"}]
    assert talk.past.ids == []
