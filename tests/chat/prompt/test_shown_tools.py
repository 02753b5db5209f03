"""A request is refused if its template leaves a tool out, and only then."""

import pytest

from streamsvc import ChatCodec, RequestError
from streamsvc.chat.template.rendering import Template
from streamsvc.protocol.request import parse_request
from tests.chat.prompt.test_continuation import Talk
from tests.families import FORMATS, WITHOUT_TOOLS, Family, assistant, call, only, result, system, tool, user

ODD_NAMES = [
    "function",
    "a",
    "system",
    "a-b",
    "a.b",
    "a1",
    "7",
    "+",
    'say "it\'s"',
    "天気",
    "é\\n",
    "<|im_end|>",
]
OVERRIDES = {"tiny-taught": "Be brief. /bare", "smollm3": "Be brief. /system_override"}
HI = [user("Hi")]

_MESSAGES = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>{% endfor %}"""


def listing(tools="tools", shown="t | tojson"):
    loop = "{% for t in " + tools + " %}{{ " + shown + " }}{{ ', ' if not loop.last }}{% endfor %}"
    return "{% if tools %}A system has {{ tools | length }} function tools: " + loop + "{% endif %}"


def named(*names):
    return [tool(name) for name in names]


@pytest.fixture
def load(tmp_path):
    def load(before, after=""):
        (tmp_path / "t.jinja").write_text(before + _MESSAGES + after)
        return ChatCodec(Family("tiny-qwen3").folder, format="qwen3", chat_template=tmp_path / "t.jinja")

    return load


def refusal(codec, messages, **request):
    with pytest.raises(RequestError) as raised:
        codec.encode(messages, **request)
    assert (raised.value.status, raised.value.code) == (400, "tool_not_shown")
    return raised.value


@only(*OVERRIDES)
@pytest.mark.parametrize("name", ["get_weather", *ODD_NAMES])
def test_a_system_message_that_drops_the_tools_is_named(family, name):
    override = system(f"{OVERRIDES[family.name]} Use {name}.")
    history = [override, user(name), assistant("", call({}, name=name)), result(name)]
    for messages, options in [
        (history, {}),
        (history, {"add_generation_prompt": False}),
        ([*history, assistant("So")], {"continue_final_message": True}),
    ]:
        error = refusal(family.codec, messages, tools=named(name), **options)
        assert f"{name!r} out of the prompt because of the system message" in error.message
        assert error.param == "messages"


@only(*OVERRIDES)
def test_the_same_message_is_served_if_no_tool_can_be_called(family):
    messages = [system(OVERRIDES[family.name]), *HI]
    request = parse_request({"messages": messages, "tools": [tool()], "tool_choice": "none"})
    assert family.inner_codec.encode(request).ids == family.reference(messages, tools=[tool()])
    assert family.codec.encode(messages).ids == family.reference(messages)


@only(*OVERRIDES)
async def test_a_chained_turn_and_a_count_are_checked(family):
    talk = Talk(family)
    await talk.turn([system("Be kind."), *HI], talk.calling())
    with pytest.raises(RequestError, match="because of the system message"):
        await talk.turn(talk.results(), "", first=system(OVERRIDES[family.name]))
    with pytest.raises(RequestError, match="because of the system message"):
        await talk.pipeline.tokenize(talk.body)


@pytest.mark.parametrize(
    ("kept", "request_fields", "missing", "cause"),
    [
        ("tools if not terse", {"chat_template_kwargs": {"x": 1, "terse": 1}}, "a", "`terse` in"),
        (
            "tools if not (x or y)",
            {"chat_template_kwargs": {"x": 1, "y": 1}},
            "a",
            "of `chat_template_kwargs`",
        ),
        ("tools if not enable_thinking", {"enable_thinking": True}, "a", "the thinking setting"),
        ("tools if add_generation_prompt", {"add_generation_prompt": False}, "a", "`add_generation_prompt`"),
        ("tools if messages[-1].content != 'Hi'", {}, "a", "something in `messages`"),
        (
            "tools if not (x or messages[0].content == 'Hi')",
            {"chat_template_kwargs": {"x": 1}},
            "a",
            "several",
        ),
        ("tools[:2]", {}, "function", "the number or order of `tools`"),
        ("tools if tools | length < 3", {}, "a", "the number or order of `tools`"),
        ("tools if t.function.name != 'system'", {}, "system", "its name or definition"),
        ("tools if t.function.name != 'a'", {"tools": named("a")}, "a", "its name or definition"),
        ("tools if t.function.name[0] != 's'", {}, "system", "its name or definition"),
        (
            "tools if t.function.description",
            {"tools": [tool(), tool("b", "")]},
            "b",
            "its name or definition",
        ),
    ],
)
def test_any_trigger_is_found(load, kept, request_fields, missing, cause):
    request = {"tools": named("a", "system", "function")} | request_fields
    error = refusal(load(listing(kept)), HI, **request)
    assert f"the tool {missing!r}" in error.message and cause in error.message


@pytest.mark.parametrize(
    "test", ["t.function.name != 'tool_77'", "not t.function.name.startswith('tool_77')"]
)
def test_one_tool_among_many_is_found(load, test):
    tools = named(*(f"tool_{n}" for n in range(200)))
    assert "'tool_77'" in refusal(load(listing(f"tools if {test}")), HI, tools=tools).message


def test_tools_that_come_after_a_prefill_are_missing(load):
    codec, messages = load("", after=listing()), [*HI, assistant("So")]
    assert codec.encode(messages, tools=[tool()]).ids
    assert (
        refusal(codec, messages, tools=[tool()], continue_final_message=True).param
        == "continue_final_message"
    )


@pytest.mark.parametrize(
    "source",
    [
        listing(shown="t"),
        listing(shown="t | tojson(ensure_ascii=true)"),
        listing(shown="t.function.name | e | upper | replace('.', '_')"),
        listing(shown="t.function.name | urlencode"),
        listing(shown="t.function.name[:12] + t.function.description"),
        listing(shown="t.function.name.split('.')[0] + t.function.description"),
        listing(shown="'The shell' if t.function.name == 'system' else t | tojson"),
        listing(shown="raise_exception('too long') if t.function.name | length > 12 else t | tojson"),
        listing("tools | sort(attribute='function.name')"),
        listing("tools | sort(attribute='function.name')", shown="t.function.name"),
        listing("tools | unique(attribute='function.name')"),
    ],
)
def test_a_template_may_respell_and_reorder_names(load, source):
    names = [name for name in ODD_NAMES if name != "<|im_end|>"]
    tools = named(*names, names[0])
    expected = Family("tiny-qwen3").tokenizer.apply_chat_template(
        HI, tools, chat_template=source + _MESSAGES, return_dict=False
    )
    assert load(source).encode(HI, tools=tools).ids == expected


@only("smollm3", *(name for name in FORMATS if name not in WITHOUT_TOOLS))
def test_odd_names_get_the_reference_ids(family):
    tools = named(*(name for name in ODD_NAMES if name != "<|im_end|>"), "python", "browser")
    assert family.codec.encode(HI, tools=tools).ids == family.reference(HI, tools=tools)


@pytest.mark.parametrize(
    ("source", "most"),
    [
        (listing(), 2),
        (listing("tools | sort(attribute='function.name')"), 14),
        (listing(shown="t.function.name[:10]"), 14),
    ],
)
def test_the_number_of_renderings_does_not_grow_with_the_tools(load, monkeypatch, source, most):
    codec, renderings, pieces = load(source), [], Template.pieces

    def counted(*arguments, **options):
        renderings.append(None)
        return pieces(*arguments, **options)

    monkeypatch.setattr(Template, "pieces", counted)
    assert codec.encode(HI, tools=named(*(f"tool_{n}" for n in range(2048)))).ids
    assert 2 <= len(renderings) <= most
