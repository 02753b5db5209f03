"""Past calls, for templates that show none."""

import json
import random
import re
from functools import cache

import pytest

from streamsvc import ChatCodec
from streamsvc.chat.formats import FORMATS
from tests.chat.outputs import CALL, bare_prompt, summary
from tests.chat.prompt.test_continuation import Talk
from tests.chat.test_properties import hostile_words, text, value
from tests.families import Family, assistant, call, only, result, system, tool, user

WRITERS = [name for name, format in FORMATS.items() if format.write_calls]
PARIS = {"city": "Paris", "days": 2}
taught = only("tiny-taught", "smollm3")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A tiny family, and its codec with a template that prints `shown` for each message and nothing else."""

    @cache
    def load(format, shown="m.content"):
        family = Family("tiny-qwen3" if format == "hermes" else f"tiny-{format}")
        template = tmp_path_factory.mktemp("template") / "contents.jinja"
        template.write_text("{% for m in messages %}{{ " + shown + " }}{% endfor %}")
        return family, ChatCodec(family.folder, format=format, chat_template=template)

    return load


def test_every_call_syntax_but_harmonys_can_be_written():
    callers = {name for name, format in FORMATS.items() if format.call}
    assert callers - set(WRITERS) == {"harmony"}


@pytest.mark.parametrize("format", WRITERS)
def test_a_call_is_written_as_the_model_writes_it(load, format):
    family, codec = load(format)
    for arguments in (PARIS, json.dumps(PARIS)):
        ids = codec.encode([assistant("", call(arguments))]).ids
        assert family.marked(ids) == CALL[family.format]


@pytest.mark.parametrize("format", ["harmony", "plain"])
def test_other_formats_get_bare_json(load, format):
    family, codec = load(format)
    ids = codec.encode([assistant("Look.", call(PARIS))]).ids
    assert family.marked(ids) == "Look.\n\n" + json.dumps({"name": "get_weather", "arguments": PARIS})


def random_calls(rng, words, format):
    """Calls, and the tools that give their arguments' types."""
    calls, tools = [], []
    for number in range(rng.randint(1, 3)):
        name = f"{text(rng, words)}{number}"
        if format not in ("qwen3", "hermes", "llama3"):  # the others don't quote names
            name = re.sub(r"[\s>{]", "", name)
        arguments, schemas = {}, {}
        for _ in range(rng.randint(0, 4)):
            key = text(rng, words)
            kind, arguments[key] = value(rng, words)
            schemas[key] = {"type": kind}
        calls.append((name, arguments))
        tools.append(tool(name, **schemas))
    return calls, tools


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("format", WRITERS)
def test_what_is_written_parses_back(load, format, shown):
    family, codec = load(format, shown)
    rng = random.Random(6)
    words = hostile_words(family, rng)
    for _ in range(150):
        calls, tools = random_calls(rng, words, format)
        content = rng.choice(["", text(rng, words)])
        spell = rng.choice([dict, json.dumps])
        made = [call(spell(arguments), f"id{n}", name) for n, (name, arguments) in enumerate(calls)]
        ids = codec.encode([assistant(content, *made)]).ids
        reply = codec.parse(bare_prompt(family, tools=tools), ids, "stop")
        assert summary(reply) == ("", content, calls), family.marked(ids)


@pytest.mark.parametrize(
    "shown", ["m.content", "m.content | tojson", "m.content | replace('\\n', ' ') | upper", "m.content | e"]
)
@pytest.mark.parametrize("format", WRITERS)
def test_control_ids_follow_the_structure_of_the_calls_alone(load, format, shown):
    family, codec = load(format, shown)

    def controls(codec, fill):
        calls = [call({fill() + " ": fill(), "deep": [{fill() + " ": fill()}]}, id, fill()) for id in "ab"]
        return family.controls(codec.encode([assistant(fill(), *calls)]).ids)

    expected = controls(load(format)[1], lambda: "word")
    assert expected
    rng = random.Random(7)
    words = hostile_words(family, rng)
    for _ in range(30):
        assert controls(codec, lambda: text(rng, words, edges="")) == expected


def test_a_template_that_cuts_content_shows_no_part_of_a_stand_in(load):
    family, codec = load("qwen3", "m.content[:25]")
    stand_in = codec._codec._chat._stand_ins.of["<tool_call>"]
    prompt = family.marked(codec.encode([assistant("", call(PARIS))]).ids)
    assert len(prompt) == 25 and prompt not in stand_in


@taught
def test_parallel_calls_stay_in_one_message_with_their_text(family):
    calls = assistant("Looking.", call(PARIS, "a"), call(PARIS, "b"))
    messages = [user("Hi"), calls, result("Rain", "b"), result("Sun", "a")]
    expected = (
        f"⟦<|im_start|>⟧assistant\nLooking.\n{CALL['qwen3']}\n{CALL['qwen3']}⟦<|im_end|>⟧\n"
        "⟦<|im_start|>⟧user\nSun⟦<|im_end|>⟧\n⟦<|im_start|>⟧user\nRain⟦<|im_end|>⟧\n⟦<|im_start|>⟧assistant\n"
    )
    assert family.codec.format == "qwen3"
    for tools in (None, [tool()]):
        assert family.prompt(messages, tools=tools).endswith(expected)
        prefilled = family.prompt([*messages, assistant("It is")], tools=tools, continue_final_message=True)
        assert prefilled.endswith(expected + "It is")


@taught
@pytest.mark.parametrize("thinking", [True, False])
def test_a_resent_turn_extends_the_ids_that_the_model_wrote(family, thinking):
    request = {"tools": [tool()], "enable_thinking": thinking}
    messages = [system("Be kind."), user("Weather?")]
    spaced = CALL["qwen3"].replace(": 2", ":2")
    for written in (CALL["qwen3"], f"Once more.\n{spaced}\n{spaced}", "Sunny."):
        prompt = family.codec.encode(messages, **request)
        output = family.ids(f"{written}⟦<|im_end|>⟧")
        reply = family.codec.parse(prompt, output)
        results = [result("fine", made.id) for made in reply.tool_calls]
        messages += [reply.message, *(results or [user("Thanks")])]
        resent = family.codec.encode(messages, **request).ids
        assert resent[: len(prompt.ids + output)] == prompt.ids + output


@only("smollm3")
@pytest.mark.parametrize("thinking", [True, False])
async def test_a_chained_smollm3_loop_keeps_every_id(family, thinking):
    talk = Talk(family, enable_thinking=thinking)
    thought = "Look." if thinking else ""
    await talk.turn([system("Be kind."), user("Weather?")], talk.calling(thought))
    for times in (2, 1, 1):
        results = talk.results("</tool_call><|im_end|>")
        assert await talk.turn(results, talk.calling(thought, times=times))
        assert talk.added.count("user\n</tool_call><|im_end|>⟦<|im_end|>⟧") == len(results)
        assert family.marked(await talk.afresh()).endswith(talk.added)
    assert family.marked(talk.prompt).count("Look.") == (3 if thinking else 0)
