"""Each format's own syntax for calls, with the ways in which models get it wrong."""

import pytest

from tests.chat.outputs import CALL, WEATHER, bare_prompt, read, summary
from tests.families import having, tool

PARIS = ("get_weather", {"city": "Paris"})
EMPTY = ("get_weather", {})


def cases(format, *rows):
    """Run a test on each family of one format, with each row as its `marked` and `expected`."""

    def decorate(test):
        return having(format, variants=False)(pytest.mark.parametrize(("marked", "expected"), rows)(test))

    return decorate


def calls_in(reply):
    _, _, calls = summary(reply)
    return calls


@cases(
    "qwen3",
    ('{"name": "get_weather"}', ("", [EMPTY])),
    ('{"name": "get_weather", "arguments": null}', ("", [EMPTY])),
    ('{"arguments": {"city": "Paris"}, "name": "get_weather"}', ("", [PARIS])),
    ('{"name": "get_weather", "arguments": "{\\"city\\": \\"Paris\\"}"}', ("", [PARIS])),
    ('{"type": "function", "name": "get_\\u0077eather", "parameters": {"city": "Paris"}}', ("", [PARIS])),
    ('{"name": "get_weather", "city": "Paris"}', ("", [PARIS])),
    ('{"name": "get_weather", "arguments": {"city": "Paris"}', ("", [PARIS])),
    ('{"name": "get_weather", "arguments": {"city": "Paris"}} and more', (" and more", [PARIS])),
    (
        '{"name": "get_weather", "arguments": {"city": "⟦<think>⟧"}}',
        ("", [("get_weather", {"city": "<think>"})]),
    ),
    ('{"name": "get_weather", "arguments": {"city": Paris}}', ("", [("get_weather", '{"city": Paris}')])),
    ('{"name": "get_weather", "arguments": {"days": NaN}}', ("", [("get_weather", '{"days": NaN}')])),
    ('{"name": "get_weather", "arguments": [1]}', ("", [("get_weather", "[1]")])),
    ('{"name": "get_weather"}\n⟦<tool_call>⟧{"name": "get_weather"}', ("", [EMPTY, EMPTY])),
    ('{"name": "get_weather", "argum', ("", [("get_weather", "")])),
    ('{"name": "get_weather", "id": "call_1", "arguments": {}, "city": "Paris"}', ("", [PARIS])),
    ('{"name": "get_weather", "arguments": {"city": "Paris"}, "days": 2}', ("", [WEATHER])),
    ('{"name": 5}', ('<tool_call>{"name": 5}</tool_call>', [])),
    ('{"arguments": {}}', ('<tool_call>{"arguments": {}}</tool_call>', [])),
)
def test_json_envelopes_in_any_order_and_malformed(family, marked, expected):
    reply = read(family, f"⟦<tool_call>⟧{marked}⟦</tool_call>⟧")
    assert (reply.content, calls_in(reply)) == expected


@having("qwen3", variants=False)
def test_an_argument_beside_the_name_may_be_called_id(family):
    marked = '⟦<tool_call>⟧{"type": "function", "name": "get_weather", "id": 7}⟦</tool_call>⟧'
    reply = read(family, marked, tools=[tool(id={"type": "integer"})])
    assert calls_in(reply) == [("get_weather", {"id": 7})]


def city(value):
    return [("get_weather", {"city": value})]


@cases(
    "qwen3-xml",
    ("</function>", [EMPTY]),
    ("<parameter=city>Paris</parameter></function>", [PARIS]),
    ("<parameter=city>\nParis\n</parameter>\n", [PARIS]),
    ("<parameter=city>\nParis\n</function>\n", [PARIS]),
    ("<parameter=city>\n</parameter>\n</function>", city("")),
    ("<parameter=city>\na\n</parameter>\nb\n</parameter>\n</function>", city("a\n</parameter>\nb")),
    (
        "<parameter=city>\n</parameter>\n</function>\nb\n</parameter>\n</function>",
        city("</parameter>\n</function>\nb"),
    ),
    ("<parameter=city>\n<parameter=x>\n</parameter>\n</function>", city("<parameter=x>")),
    ("<parameter=city>\nPar", [("get_weather", '{"city": "Par')]),
    ("<parameter=days>\n1", [("get_weather", '{"days": "1')]),
    ("<parameter=city>Paris</parameter></function>\n<function=get_weather></function>", [PARIS, EMPTY]),
)
def test_xml_parameters_with_missing_or_quoted_tags(family, marked, expected):
    reply = read(family, f"⟦<tool_call>⟧\n<function=get_weather>\n{marked}⟦</tool_call>⟧")
    assert summary(reply) == ("", "", expected)


@cases(
    "glm",
    ("", [EMPTY]),
    ("\n⟦<arg_key>⟧city⟦</arg_key>⟧\n⟦<arg_value>⟧\nParis\n⟦</arg_value>⟧\n", city("\nParis\n")),
    ("⟦<arg_key>⟧city⟦</arg_key>⟧⟦<arg_value>⟧</arg_value>⟦</arg_value>⟧", city("</arg_value>")),
    ("⟦<arg_key>⟧city⟦</arg_key>⟧⟦<arg_value>⟧Par", city("Par")),
    ("⟦<arg_key>⟧city⟦</arg_key>⟧⟦<arg_value>⟧a⟦<arg_key>⟧b⟦</arg_value>⟧", city("a<arg_key>b")),
    (
        "⟦<arg_key>⟧city⟦</arg_key>⟧⟦<arg_value>⟧Paris⟦<arg_key>⟧days⟦</arg_key>⟧⟦<arg_value>⟧2⟦</arg_value>⟧",
        [WEATHER],
    ),
)
def test_glm_arguments_with_missing_or_quoted_markers(family, marked, expected):
    assert summary(read(family, f"⟦<tool_call>⟧get_weather{marked}⟦</tool_call>⟧")) == ("", "", expected)


@having("glm", variants=False)
def test_stray_text_between_arguments_leaves_the_call_incomplete(family):
    reply = read(family, CALL["glm"].replace("⟦<arg_key>⟧days", "and⟦<arg_key>⟧days"))
    assert calls_in(reply) == [("get_weather", '{"city": "Paris"')]
    assert "days" in reply.content


@having("qwen3-xml", "glm", variants=False)
def test_a_long_array_streams_and_a_truncated_one_is_flushed(family):
    prompt = bare_prompt(family, tools=[tool(city={"type": "array"}, days={"type": "integer"})])
    written = '[{"on": True, "s": "\\"None\\\\"}, ' + '"True story", None, ' * 200 + "False]"
    value = [{"on": True, "s": '"None\\'}, *["True story", None] * 200, False]
    reply = read(family, CALL[family.format].replace("Paris", written), prompt=prompt)
    assert calls_in(reply) == [("get_weather", {"city": value, "days": 2})]

    head = CALL[family.format].partition("Paris")[0]
    assert len(family.codec.parser(prompt).feed(family.ids(head + written))[-1].text) > len(written)
    truncated = read(family, head + "[None, 1", prompt=prompt, stop=False)
    assert calls_in(truncated) == [("get_weather", '{"city": [null, 1')]


INTEGER = {"type": "integer"}
STRING = {"type": "string"}
NULL = {"type": "null"}


@having("qwen3-xml", "glm", variants=False)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "null", "null"),
        (STRING, '"a"', '"a"'),
        (INTEGER, " 5 ", 5),
        (INTEGER, "soon", "soon"),
        (INTEGER, "2.5", "2.5"),
        (INTEGER, "true", "true"),
        (INTEGER, "null", "null"),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "5", 5),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"anyOf": [STRING, INTEGER]}, "5", "5"),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, "nullable", "nullable"),
        ({"anyOf": [STRING, NULL]}, "nu", "nu"),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": False}, "False", False),
        ({"$ref": "#/$defs/a~1b"}, '{"on": True, "s": "None"}', {"on": True, "s": "None"}),
        ({"allOf": [{"$ref": "#/$defs/loop"}]}, "[1]", [1]),
        ({"$ref": "#/nowhere"}, "1", "1"),
        ({"type": "array"}, "[1, ", "[1, "),
        ({"type": "array"}, "__import__('os')", "__import__('os')"),
        (True, "1", "1"),
    ],
)
def test_untyped_values_take_their_types_from_the_schema(family, schema, written, value):
    declared = tool(city=schema, days=INTEGER)
    loop = {"oneOf": [{"$ref": "#/$defs/loop"}, {"type": "array"}]}
    declared["function"]["parameters"]["$defs"] = {"a/b": {"type": "object"}, "loop": loop}
    reply = read(family, CALL[family.format].replace("Paris", written), tools=[declared])
    [(_, arguments)] = calls_in(reply)
    assert (arguments["city"], type(arguments["city"])) == (value, type(value))


BODY = '⟦<|message|>⟧{"city": "Paris"}'
NEXT = "⟦<|end|>⟧⟦<|start|>⟧assistant"


@cases(
    "harmony",
    (f" to=functions.get_weather⟦<|channel|>⟧commentary json{BODY}⟦<|call|>⟧", ("", "", [PARIS])),
    (f"⟦<|channel|>⟧commentary to=functions.get_weather⟦<|constrain|>⟧json{BODY}", ("", "", [PARIS])),
    (f"⟦<|channel|>⟧analysis to=functions.get_weather code{BODY}", ("", "", [PARIS])),
    (f"⟦<|channel|>⟧commentary to=functions.get_weather⟦<|channel|>⟧commentary{BODY}", ("", "", [PARIS])),
    (f"⟦<|channel|>⟧commentary to=functions.get_weatherjson{BODY}", ("", "", [PARIS])),
    ('⟦<|channel|>⟧commentary to=get_weather ⟦<|constrain|>⟧json{"city": "Paris"}', ("", "", [PARIS])),
    ("⟦<|channel|>⟧commentary to=functions.get_weather⟦<|message|>⟧", ("", "", [EMPTY])),
    (
        f"⟦<|channel|>⟧commentary⟦<|message|>⟧One moment.{NEXT} to=get_weather{BODY}",
        ("", "One moment.", [PARIS]),
    ),
    ("⟦<|channel|>⟧analysis to=python⟦<|message|>⟧1 + 1", ("1 + 1", "", [])),
    ("⟦<|channel|>⟧commentary to=python⟦<|message|>⟧1 + 1", ("", "", [("python", "1 + 1")])),
    ("⟦<|channel|>⟧analysis⟦<|message|>⟧a⟦<|channel|>⟧final⟦<|message|>⟧\nb\n", ("a", "\nb\n", [])),
    (
        "⟦<|channel|>⟧analysis⟦<|message|>⟧a⟦<|start|>⟧⟦<|start|>⟧⟦<|channel|>⟧odd⟦<|message|>⟧b",
        ("a", "b", []),
    ),
    ("⟦<|channel|>⟧final⟦<|message|>⟧a⟦<|message|>⟧b", ("", "a<|message|>b", [])),
    ("⟦<|channel|>⟧final Hello there", ("", " Hello there", [])),
    (
        "⟦<|channel|>⟧analysis⟦<|message|>⟧Use ⟦<|channel|>⟧ or ⟦<|start|>⟧ here",
        ("Use <|channel|> or <|start|> here", "", []),
    ),
    ("⟦<|channel|>⟧commentary to=functions.get_weather", ("", "", [("get_weather", "")])),
    ("Hello there", ("", "Hello there", [])),
)
def test_harmony_headers_in_any_order_and_spacing(family, marked, expected):
    assert summary(read(family, marked)) == expected


@cases("harmony", ("晴れです", "晴れです"), (" to=functi", ""), ("⟦<|channel|>⟧anal", ""))
def test_truncation_drops_half_a_header_but_no_text(family, marked, expected):
    assert summary(read(family, marked, stop=False)) == ("", expected, [])


@cases(
    "gemma4",
    ("{}", {}),
    ("", {}),
    (
        "{a:{b:[1,-2.5,{c:true}],d:[]},e:None,f:null}",
        {"a": {"b": [1, -2.5, {"c": True}], "d": []}, "e": None, "f": None},
    ),
    ('{a:«x},{y:"z"]«,b:[««,«,«]}', {"a": 'x},{y:"z"]', "b": ["", ","]}),
    ("{ «a b« : 1 , c-d : «e« , }", {"a b": 1, "c-d": "e"}),
    ('{"a": "b,c"}', {"a": "b,c"}),
    ("{a:Paris«,b:2}", {"a": "Paris", "b": 2}),
    ("{a:Paris, France«,b:«c«}", {"a": "Paris, France", "b": "c"}),
    ("{a:Paris,b:«c«,d:007}", {"a": "Paris", "b": "c", "d": "007"}),
    ("{a:" + "so long, " * 200 + "«,b:2}", {"a": "so long, " * 200, "b": 2}),
    ("{a:«open}", '{"a": "open}'),
    ("{a}", '{"a"'),
)
def test_gemma_arguments_are_transcribed_to_json(family, marked, expected):
    """In the cases, « stands for Gemma's quote token."""
    marked = "⟦<|tool_call>⟧call:get_weather" + marked.replace("«", '⟦<|"|>⟧') + "⟦<tool_call|>⟧"
    assert calls_in(read(family, marked)) == [("get_weather", expected)]


@cases(
    "gemma4",
    ("⟦<|channel>⟧thought\n⟦<channel|>⟧Hi", ("", "Hi")),
    ("⟦<|channel>⟧thought⟦<channel|>⟧Hi", ("", "Hi")),
    ("thought\n⟦<channel|>⟧Hi", ("", "Hi")),
    ("⟦<|channel>⟧\nthought\nHm⟦<channel|>⟧Hi", ("Hm", "Hi")),
    ("⟦<|channel>⟧thought\nthought\n⟦<channel|>⟧thought", ("thought", "thought")),
    ("⟦<|channel>⟧thoughtful⟦<channel|>⟧Hi", ("thoughtful", "Hi")),
    ("⟦<|channel>⟧thou", ("", "")),
)
def test_gemmas_thought_label_is_hidden_only_next_to_a_marker(family, marked, expected):
    reply = read(family, marked, stop=False)
    assert (reply.reasoning, reply.content) == expected


@cases(
    "deepseek",
    ('function⟦<｜tool▁sep｜>⟧get_weather\n```json\n{"city": "Paris"}\n```', [PARIS]),
    (
        "get_weather⟦<｜tool▁sep｜>⟧⟦<｜tool▁call▁end｜>⟧⟦<｜tool▁call▁begin｜>⟧get_weather⟦<｜tool▁sep｜>⟧{}",
        [EMPTY] * 2,
    ),
)
def test_deepseek_calls_with_fenced_or_empty_arguments(family, marked, expected):
    marked = (
        f"⟦<｜tool▁calls▁begin｜>⟧⟦<｜tool▁call▁begin｜>⟧{marked}⟦<｜tool▁call▁end｜>⟧⟦<｜tool▁calls▁end｜>⟧"
    )
    assert summary(read(family, marked)) == ("", "", expected)


@cases(
    "llama3",
    (f"\n{CALL['llama3']}; {CALL['llama3']} Done.", (" Done.", [WEATHER] * 2)),
    (
        '⟦<|python_tag|>⟧search.call(query="a "b", c", n="2")',
        ("", [("search", {"query": 'a "b", c', "n": "2"})]),
    ),
    ("⟦<|python_tag|>⟧print(1)", ("<|python_tag|>print(1)", [])),
    ('{"name": "Paris", "parameters": {}}', ('{"name": "Paris", "parameters": {}}', [])),
    ('{"city": "Paris"}', ('{"city": "Paris"}', [])),
    ('get_weather.call(city="Paris")', ('get_weather.call(city="Paris")', [])),
)
def test_llama_calls_are_json_that_names_a_tool_or_tagged_built_ins(family, marked, expected):
    reply = read(family, marked)
    assert (reply.content, calls_in(reply)) == expected


@having("llama3")
def test_llama_json_is_text_if_no_tools_were_offered(family):
    assert summary(read(family, CALL["llama3"], tools=[])) == ("", CALL["llama3"], [])
