"""A garbled call is mended if it has one reading. Otherwise it is not whole, and doesn't parse."""

import json

import pytest

from streamsvc import ToolArgs
from tests.chat.outputs import CALL, WEATHER, bare_prompt, read, summary
from tests.families import having, only, tool

NOT_WHOLE = None
PARIS = {"city": "Paris"}
BOTH = {"city": "Paris", "days": 2}

STRING = {"type": "string"}
ARRAY = {"type": "array"}
OBJECT = {"type": "object"}
STRING_OR_STRINGS = {"anyOf": [STRING, {"type": "array", "items": STRING}]}
STRING_OR_POINT = {"anyOf": [STRING, OBJECT | {"properties": {"x": {"type": "number"}}, "required": ["x"]}]}

untyped = only("tiny-qwen3-xml", "tiny-glm")


def cases(format, *rows):
    """Run a test on each family of one format, with each row as its `written` and `expected`."""

    def decorate(test):
        return having(format, variants=False)(pytest.mark.parametrize(("written", "expected"), rows)(test))

    return decorate


def arguments_of(reply):
    """Those of the reply's only call, or `NOT_WHOLE`."""
    (call,) = reply.tool_calls
    if call.complete:
        assert reply.content == ""
        return json.loads(call.arguments)
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)
    return NOT_WHOLE


def xml_call(parameters):
    return f"⟦<tool_call>⟧\n<function=get_weather>\n{parameters}\n</function>\n⟦</tool_call>⟧"


CITY = "<parameter=city>\nParis\n"
DAYS = "<parameter=days>\n2\n</parameter>"
NESTED = "a\n<parameter=x>\n1\n</parameter>\nb"


@cases(
    "qwen3-xml",
    (CITY + DAYS, BOTH),
    (f"<parameter=days>\n2\n{CITY}</parameter>", BOTH),
    (f"<parameter=city>Paris\n{DAYS}", BOTH),
    (f"<function=get_weather>\n{DAYS}\n</function>", {"days": 2}),
    ('<parameter="city">\nParis\n</parameter>', PARIS),
    (f"{DAYS}\n{DAYS}", {"days": 2}),
    ("<parameter=city>\n<b>Paris</b>", {"city": "<b>Paris</b>"}),
    ('<parameter=city>\nf("<parameter=days>")\n</parameter>', {"city": 'f("<parameter=days>")'}),
    (f"<parameter=city>\n{NESTED}\n</parameter>", {"city": NESTED}),
    (
        "<parameter=city>\nUse ⟦<tool_call>⟧ here\n</parameter>",
        {"city": "Use <tool_call> here"},
    ),
    (f"{CITY}</parameter >", NOT_WHOLE),
    (f"{CITY}</paramter>", NOT_WHOLE),
    (f"{CITY}</city>\n{DAYS}", NOT_WHOLE),
    (f"{CITY}</parameter\n{DAYS}", NOT_WHOLE),
    (f"{CITY}</parameter>\n</parameter>", NOT_WHOLE),
    (f"{CITY}</parameter>\nstray", NOT_WHOLE),
    (f"{CITY}</parameter>\n<paramter=days>\n2\n</parameter>", NOT_WHOLE),
    (f'{CITY}</parameter>\n<parameter name="days">\n2\n</parameter>', NOT_WHOLE),
    (f"{CITY}<parameter=unit>\nC\n</parameter>", NOT_WHOLE),
    (f"{CITY}{DAYS}\nmore\n</parameter>", NOT_WHOLE),
    ("<parameter=city>Paris<parameter=days>2</parameter>", NOT_WHOLE),
    (f"<parameter=city>\n{DAYS}", NOT_WHOLE),
    (f"{DAYS}\n{DAYS.replace('2', '3')}", NOT_WHOLE),
    ("<parameter=>\nParis\n</parameter>", NOT_WHOLE),
    (f"</function>\n{DAYS}", NOT_WHOLE),
)
def test_xml_tags(family, written, expected):
    assert arguments_of(read(family, xml_call(written))) == expected


@only("tiny-qwen3-xml")
def test_a_tag_in_a_value_is_no_quotation_if_a_required_parameter_is_missing(family):
    declared = tool()
    declared["function"]["parameters"]["required"] = ["city", "days"]
    reply = read(family, CALL["qwen3-xml"].replace("<parameter=days>", ""), tools=[declared])
    assert arguments_of(reply) is NOT_WHOLE


GLM_MARKERS = {"(": "⟦<arg_key>⟧", ")": "⟦</arg_key>⟧", "[": "⟦<arg_value>⟧", "]": "⟦</arg_value>⟧"}


@cases(
    "glm",
    ("((city)[Paris]((days)[2]", BOTH),
    ("(city))[[Paris]](days))[2]", BOTH),
    ("(city)[Paris](days)[2", BOTH),
    ("(city)[Paris((days)[2", BOTH),
    ("(city[Paris](days)2]", BOTH),
    ("(\ncity\n)[Paris]", PARIS),
    ("(city)[]", {"city": ""}),
    ("(city)[", NOT_WHOLE),
    ("(city)(days)[2]", NOT_WHOLE),
    ("()[Paris]", NOT_WHOLE),
    ("(ci\nty)[Paris]", NOT_WHOLE),
    ("(cityParis]", NOT_WHOLE),
    ("(cityParis[]", NOT_WHOLE),
    ("(city)[Parisdays)[2]", NOT_WHOLE),
    ("(city)[Paris(days2]", NOT_WHOLE),
    ("(city)[Paris(]", NOT_WHOLE),
    ("(city)[Paris][2]", NOT_WHOLE),
    ("(city)[Paris](city)[Rome]", NOT_WHOLE),
)
def test_glm_markers(family, written, expected):
    """In the cases, parentheses stand for the markers around a key, and brackets for those around a value."""
    marked = written.translate(str.maketrans(GLM_MARKERS))
    assert arguments_of(read(family, f"⟦<tool_call>⟧get_weather{marked}⟦</tool_call>⟧")) == expected


def read_value(family, schema, written):
    marked = CALL[family.format].replace("Paris", written)
    arguments = arguments_of(read(family, marked, tools=[tool(city=schema, days={"type": "integer"})]))
    return arguments and arguments["city"]


@untyped
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (ARRAY, "['a', 'b']", ["a", "b"]),
        (OBJECT, "{'on': True, 'at': (1, None),}", {"on": True, "at": [1, None]}),
        (ARRAY, r"""['it\'s "x"', "it's", '\x41\u00e9\U0001F600\n\d']""", ['it\'s "x"', "it's", "Aé😀\n\\d"]),
        (ARRAY, '["a\nb", "\\/"]', ["a\nb", "/"]),
        (ARRAY, "('a',)", ["a"]),
        (STRING_OR_STRINGS, '["a.txt", "b.txt"]', ["a.txt", "b.txt"]),
        (STRING_OR_STRINGS, " ['a.txt']", ["a.txt"]),
        ({"type": ["string", "object"]}, '{"a": 1}', {"a": 1}),
        (STRING_OR_POINT, '{"x": 1}', {"x": 1}),
        (STRING_OR_STRINGS, repr(["it's"] * 300), ["it's"] * 300),
        (ARRAY, json.dumps([1] * 300) + ', "invented": 1', NOT_WHOLE),
    ],
    ids=lambda value: str(value)[:30],
)
def test_untyped_arrays_and_objects(family, schema, written, value):
    assert read_value(family, schema, written) == value


@untyped
@pytest.mark.parametrize(
    ("schema", "written"),
    [
        *[(ARRAY, text) for text in ("[1 + 1]", "['a' 'b']", "[x for x in 'a']", "[,]", "(1)", "[1}", "'a'")],
        *[(OBJECT, text) for text in ("{1: 2}", "{'a'}", "{'a': }", r"{'a': '\U99999999'}")],
        *[
            (STRING_OR_STRINGS, text)
            for text in ("[1, 2]", '["a"] and more', "[draft]", '{"a": 1}', " ", "[")
        ],
        *[(STRING_OR_POINT, text) for text in ('{"y": 1}', '{"x": "1"}')],
        (STRING, '["a"]'),
    ],
)
def test_untyped_text_that_is_no_allowed_literal_stays_a_string(family, schema, written):
    assert read_value(family, schema, written) == written


@untyped
def test_a_brace_after_a_long_array_does_not_close_the_arguments(family):
    marked = CALL[family.format].partition("Paris")[0] + json.dumps([1] * 300) + "}"
    assert arguments_of(read(family, marked, tools=[tool(city=ARRAY)])) is NOT_WHOLE


@untyped
@pytest.mark.parametrize("start", ["Dear", "[INFO]", "[1] Smith", '["a"] or'])
def test_a_string_streams_once_it_can_no_longer_be_an_array(family, start):
    parser = family.codec.parser(bare_prompt(family, tools=[tool(city=STRING_OR_STRINGS)]))
    frames = parser.feed(family.ids(CALL[family.format].partition("Paris")[0] + start))
    assert isinstance(frames[-1], ToolArgs) and frames[-1].text == '{"city": ' + json.dumps(start)[:-1]


@cases(
    "gemma4",
    ("{city:'Tea, time: 4'}", {"city": "Tea, time: 4"}),
    ("""{'city':'it\\'s "x"',days:2}""", {"city": 'it\'s "x"', "days": 2}),
    ('{city:"a\n\tb"}', {"city": "a\n\tb"}),
    ("{city:Paris, days: 2}", BOTH),
    ("{city:«Paris«\ndays:2}}", BOTH),
    ('{city="at 4:15"}', NOT_WHOLE),
    ("{city=at 4:15}", NOT_WHOLE),
    ("{city:Tea, time: 4}", NOT_WHOLE),
    ("{city:4, time: 5«}", NOT_WHOLE),
    ("{city:“Paris”}", NOT_WHOLE),
    ("{city:'it's at 4:15'}", NOT_WHOLE),
    ("{city:Paris days:2}", NOT_WHOLE),
    ("{city:«Paris,note:«4:15«}", NOT_WHOLE),
    ("{city:Paris,days:two«}", NOT_WHOLE),
    ('{city:"Paris«,days:«2"}', NOT_WHOLE),
    ("{city:«Paris«},days:2}", NOT_WHOLE),
    ("{city:,days:2}", NOT_WHOLE),
    ("{:2}", NOT_WHOLE),
    ("{days:[2}}", NOT_WHOLE),
    ("{days:2,days:3}", NOT_WHOLE),
)
def test_gemma_quotes_and_keys(family, written, expected):
    """In the cases, « stands for Gemma's quote token."""
    marked = "⟦<|tool_call>⟧call:get_weather" + written.replace("«", '⟦<|"|>⟧') + "⟦<tool_call|>⟧"
    assert arguments_of(read(family, marked)) == expected


@only("tiny-qwen3", "tiny-harmony", "tiny-deepseek", "tiny-llama3")
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"city": "a\n\tb\x01", "c\nd": ["\r"]}', {"city": "a\n\tb\x01", "c\nd": ["\r"]}),
        ('{"city": "Paris"}}}', PARIS),
        ('{"days": 2, "days": 2}', {"days": 2}),
        ('{"days": 1, "days": true}', NOT_WHOLE),
        ('\ufeff{"days": 2}', NOT_WHOLE),
        ('{"city": "a\\\nb"}', NOT_WHOLE),
        ('{"city": "Paris"}}, "days": 2}', NOT_WHOLE),
        ('{"city": "Paris"}, days: 2}', NOT_WHOLE),
        ('{"city": "Paris"}{"days": 2}', NOT_WHOLE),
    ],
)
def test_json_arguments(family, written, expected):
    assert arguments_of(read(family, CALL[family.format].replace(json.dumps(BOTH), written))) == expected


@cases(
    "qwen3",
    ('"arguments": "{\\"city\\": \\"a\nb\\"} ", "days": 2', {"city": "a\nb", "days": 2}),
    ('"type": "function", "id": "call_1", "city": "Paris"', PARIS),
    ('"arguments": {"city": "Paris"}, "id": 7', NOT_WHOLE),
    ('"arguments": {"city": "Paris"}, "city": "Rome"', NOT_WHOLE),
    ('"city": "Paris", "city": "Rome"', NOT_WHOLE),
    ('"arguments": {}, "arguments": {"city": "Paris"}', NOT_WHOLE),
    ('"arguments": {}, "name": "other"', NOT_WHOLE),
    ('"arguments": {}, "city"', NOT_WHOLE),
)
def test_json_envelopes(family, written, expected):
    marked = f'⟦<tool_call>⟧{{"name": "get_weather", {written}}}⟦</tool_call>⟧'
    declared = tool(city=STRING, days={}, id={}, type=STRING)
    assert arguments_of(read(family, marked, tools=[declared])) == expected


@having("qwen3", variants=False)
@pytest.mark.parametrize("name_first", [True, False])
def test_an_indented_call_without_its_opener(family, name_first):
    members = [("name", "get_weather"), ("arguments", BOTH)]
    text = json.dumps(dict(members if name_first else reversed(members)), indent=2)
    assert summary(read(family, f"So {{x}}.\n{text}\n⟦</tool_call>⟧")) == ("", "So {x}.", [WEATHER])
    assert summary(read(family, text)) == ("", text, [])
    undeclared = text.replace("get_weather", "get_\nweather")
    assert summary(read(family, undeclared + "⟦</tool_call>⟧")) == ("", undeclared + "</tool_call>", [])


@having("harmony", variants=False)
@pytest.mark.parametrize(
    "header",
    [
        "⟦<|channel|>⟧commentary to= functions.get_weather⟦<|message|>⟧",
        "⟦<|channel|>⟧commentary to = get_weather ⟦<|constrain|>⟧json⟦<|message|>⟧",
        " to=functions. get_weather⟦<|channel|>⟧commentary⟦<|message|>⟧",
        '⟦<|channel|>⟧commentary to="functions.get_weather"⟦<|message|>⟧',
        "⟦<|channel|>⟧commentary functions.get_weather⟦<|message|>⟧",
        "⟦<|channel|>⟧tools to=functions.get_weather ⟦<|constrain|>⟧json⟦<|message|>⟧",
        "⟦<|channel|>⟧tool call to=functions.get_weather json",
        "⟦<|channel|>⟧toolsto=functions.get_weather⟦<|message|>⟧",
        " to=functions.get_weather⟦<|channel|>⟧tools json⟦<|message|>⟧",
        "⟦<|channel|>⟧commentary to=functions.get_weather⟦<|message|>⟧⟦<|message|>⟧",
    ],
)
def test_a_harmony_header_is_never_the_answer(family, header):
    assert summary(read(family, header + json.dumps(BOTH))) == ("", "", [WEATHER])


@cases(
    "gemma4",
    ("Hi.⟦<|channel>⟧thought\n⟦<channel|>⟧", "Hi."),
    ("Hi.\n⟦<|channel>⟧thought\n\n⟦<channel|>⟧\n", "Hi."),
    ("Hi.⟦<channel|>⟧⟦<channel|>⟧", "Hi."),
    ("Hi.⟦<|channel>⟧thought\n", "Hi."),
    ("Hi.⟦<|channel>⟧thou", "Hi."),
    ("Hi.\n⟦<|channel>⟧⟦<channel|>⟧Bye.", "Hi.\nBye."),
    ("Hi.⟦<channel|>⟧ Bye.", "Hi. Bye."),
)
def test_gemmas_empty_thought_or_stray_closer_adds_nothing_to_the_answer(family, written, expected):
    assert summary(read(family, written, stop=False)) == ("", expected, [])
