"""What holds for the output of every format."""

import json

import pytest
import torch

from streamsvc import Content, Done, Reasoning, Start, ToolArgs, ToolCall, ToolEnd, Usage, fold
from tests.chat.outputs import (
    CALL,
    CALLERS,
    STOP,
    THINK,
    WEATHER,
    answer,
    bare_prompt,
    frames_of,
    read,
    summary,
)
from tests.families import assistant, call, having, only, result, system, tool, user

MARKED = [name for name in CALLERS if name not in ("harmony", "llama3")]
THINK_PAIR = [name for name in THINK if name != "harmony"]


def each(*formats):
    return having(*formats, variants=False)


def stream(family, marked, **request):
    ids = family.ids(f"{marked}⟦{STOP[family.format]}⟧")
    return frames_of(family, bare_prompt(family, **request), [[id] for id in ids])


def parts(family, index):
    """The real markers of a format's call, by their place in it."""
    return [part.partition("⟧")[0] for part in CALL[family.format].split("⟦")[1:]][index]


@having()
def test_the_format_and_its_stops_are_detected(family):
    assert family.codec.format == family.format
    assert family.control[STOP[family.format]] in family.codec.stop_ids


@each(*THINK)
def test_reasoning_then_a_call(family):
    reply = read(family, THINK[family.format].format("Need weather.") + CALL[family.format])
    assert (summary(reply), reply.finish_reason) == (("Need weather.", "", [WEATHER]), "tool_calls")
    assert family.marked(reply.token_ids).replace("⟦", "").replace("⟧", "") == reply.raw_text


@each("glm")
def test_frames_and_usage(family):
    ids = family.ids("⟦<think>⟧Hm⟦</think>⟧So" + CALL["glm"] + "⟦<|observation|>⟧ignored", by_letter=True)
    frames = frames_of(family, bare_prompt(family), [ids])
    assert frames == [
        Start("", 0, str(family.folder), 0),
        Reasoning("", 1, "Hm"),
        Content("", 2, "So"),
        ToolCall("", 3, 0, frames[3].call_id, "get_weather"),
        ToolArgs("", 4, 0, '{"city": "Paris", "days": 2}'),
        ToolEnd("", 5, 0),
        Done("", 6, "tool_calls", Usage(0, len(ids) - len("ignored"), 2, 0)),
    ]


@each("qwen3-xml", "glm", "deepseek")
def test_o1_a_prompt_that_opens_reasoning(family):
    prompt = family.codec.encode([user("Hi")], reasoning_effort="high")
    assert summary(read(family, "plan⟦</think>⟧Hello", prompt=prompt)) == ("plan", "Hello", [])


@having(*THINK_PAIR)
def test_o1_a_prompt_with_thinking_off_and_reasoning_in_its_history(family):
    history = [system("Use <think>"), user("a"), assistant("b", reasoning_content="c"), user("<think>")]
    prompt = family.codec.encode(history, reasoning_effort="none")
    assert summary(read(family, "Hello", prompt=prompt)) == ("", "Hello", [])


@only("gemma4/31b-2026-07")
def test_o1_an_open_channel_after_a_tool_result(family):
    messages = [user("Hi"), assistant("", call({})), result("Sunny")]
    prompt = family.codec.encode(messages, tools=[tool()], reasoning_effort="high")
    assert summary(read(family, "thought it so\n⟦<channel|>⟧Sun", prompt=prompt)) == (
        "thought it so",
        "Sun",
        [],
    )


@each(*THINK)
@pytest.mark.parametrize("stop", [True, False])
def test_o2_reasoning_that_is_never_closed(family, stop):
    reply = read(family, THINK[family.format].partition("{}")[0] + "on and on\n", stop=stop)
    assert (summary(reply), reply.finish_reason) == (("on and on\n", "", []), "stop" if stop else "length")


@each(*THINK_PAIR)
def test_o3_a_call_begun_inside_reasoning(family):
    opening = THINK[family.format].partition("{}")[0] + "need it"
    assert summary(read(family, opening + CALL[family.format])) == ("need it", "", [WEATHER])
    undeclared = CALL[family.format].replace("get_weather", "other")
    spelled = undeclared.replace("⟦", "").replace("⟧", "")
    assert summary(read(family, opening + undeclared)) == ("need it" + spelled, "", [])


@each(*THINK_PAIR)
def test_o3_a_call_abandoned_inside_reasoning_does_not_swallow_the_answer(family):
    reply = read(family, THINK[family.format].format(CALL[family.format].partition("ris")[0]) + "Hello")
    assert (reply.content, [call.complete for call in reply.tool_calls]) == ("Hello", [False])


@each(*THINK)
def test_o4_spelled_markers_are_text_in_every_field(family):
    text = "Write " + "".join(marker for marker in family.control if "▁" not in marker)[:600] + " here."
    marked = THINK[family.format].format(text) + answer(family, text)
    assert summary(read(family, marked)) == (text, text, [])


@each(*CALLERS)
def test_o4_a_whole_call_that_is_only_spelled_is_text(family):
    text = "See: " + CALL[family.format].replace("⟦", "").replace("⟧", "")
    assert summary(read(family, answer(family, text))) == ("", text, [])


@each(*MARKED)
def test_o4_real_markers_out_of_place_go_out_as_their_spelling(family):
    think = THINK[family.format].format("x")
    marked = f"Use ⟦{parts(family, 0)}⟧ to call, then ⟦{parts(family, -1)}⟧; or {think}."
    assert summary(read(family, marked)) == ("", marked.replace("⟦", "").replace("⟧", ""), [])


@each("qwen3", "qwen3-xml", "gemma4")
def test_o5_a_missing_opener(family):
    bare = CALL[family.format].partition("⟧")[2].lstrip()
    assert summary(read(family, "Checking.\n" + bare)) == ("", "Checking.", [WEATHER])
    for text in (bare.replace("get_weather", "other"), bare.rpartition("⟦")[0]):
        assert summary(read(family, text)) == ("", text.replace("⟦", "").replace("⟧", ""), [])


@each("glm")
def test_o5_a_missing_opener_at_the_start_of_the_answer(family):
    assert summary(read(family, CALL["glm"].partition("⟧")[2])) == ("", "", [WEATHER])
    assert summary(read(family, "get_weather is a tool")) == ("", "get_weather is a tool", [])


@each(*MARKED)
def test_o6_text_after_a_call_survives(family):
    assert summary(read(family, f"Before.\n{CALL[family.format]}\nAfter.\n")) == (
        "",
        "Before.\nAfter.\n",
        [WEATHER],
    )


@each(*CALLERS)
@pytest.mark.parametrize("held", ["a <function", 'a {"na', "a call", "a\n\n", "{"])
def test_o6_held_text_is_flushed_at_the_end(family, held):
    assert read(family, answer(family, held), stop=False).content == held


@each(*CALLERS)
def test_o7_a_cut_off_call_is_never_whole(family):
    ids = family.ids(CALL[family.format].replace("⟦<｜tool▁calls▁end｜>⟧", ""), by_letter=True)
    named = 0
    for end in range(len(ids) + (family.format not in MARKED)):
        reply = family.codec.parse(bare_prompt(family), ids[:end])
        assert reply.finish_reason == "length"
        for cut in reply.tool_calls:
            named += 1
            assert not cut.complete and not reply.content
            with pytest.raises(json.JSONDecodeError):
                json.loads(cut.arguments)
    assert named > 10


@each(*MARKED)
def test_o7_a_whole_call_before_the_limit_is_still_length(family):
    reply = read(family, CALL[family.format], stop=False)
    assert (summary(reply), reply.finish_reason) == (("", "", [WEATHER]), "length")


@each(*CALLERS)
def test_o7_a_stop_inside_a_value_is_no_call_to_run(family):
    reply = read(family, CALL[family.format].partition("ris")[0])
    assert (summary(reply), reply.finish_reason) == (("", "", [("get_weather", '{"city": "Pa')]), "stop")


@each(*CALLERS)
def test_o7_a_stop_before_the_arguments_is_no_call_to_run(family):
    head = CALL[family.format].partition("city")[0]
    for end in range(head.index("get_weather"), len(head) + 1):
        if head[:end].count("⟦") == head[:end].count("⟧") and not head[:end].endswith("⟦<|message|>⟧"):
            assert not any(call.complete for call in read(family, head[:end]).tool_calls), head[:end]


@each(*CALLERS)
@pytest.mark.parametrize(
    "value", ["\tx = 1\n", "\n\n a \n\n", 'print("</parameter>")', "</tool_call> {[,:\\ é😀", ""]
)
def test_o9_values_are_not_altered(family, value):
    written = json.dumps(value)[1:-1] if '"Paris"' in CALL[family.format] else value
    reply = read(family, CALL[family.format].replace("Paris", written))
    assert summary(reply) == ("", "", [("get_weather", {"city": value, "days": 2})])


@each(*CALLERS)
def test_o10_repeated_calls(family):
    between = "⟦<|end|>⟧⟦<|start|>⟧assistant" if family.format == "harmony" else "\n"
    frames = stream(family, between.join([CALL[family.format]] * 3))
    assert summary(fold(frames)) == ("", "", [WEATHER] * 3)
    calls = [frame for frame in frames if isinstance(frame, ToolCall)]
    assert ([call.index for call in calls], len({call.call_id for call in calls})) == ([0, 1, 2], 3)


@each(*CALLERS)
def test_o11_an_undeclared_name_is_forwarded_if_the_call_is_marked(family):
    marked = CALL[family.format].replace("get_weather", "fs.read-all")
    reply = read(family, ("⟦<|python_tag|>⟧" if family.format == "llama3" else "") + marked)
    assert [(call.name, call.complete) for call in reply.tool_calls] == [("fs.read-all", True)]


@each(*MARKED)
def test_o11_with_no_usable_header_the_text_comes_back(family):
    marked = f"⟦{parts(family, 0)}⟧\nnot a call at all⟦{parts(family, -1)}⟧"
    reply = read(family, marked)
    assert (summary(reply), reply.finish_reason) == (
        ("", marked.replace("⟦", "").replace("⟧", ""), []),
        "stop",
    )


@each("qwen3", "glm")
def test_o14_split_and_invalid_utf8(family):
    byte = {value: family.tokenizer.convert_tokens_to_ids(char) for value, char in ((0xC3, "Ã"), (0xA9, "©"))}
    ids = [*family.ids("⟦<think>⟧"), byte[0xC3], byte[0xA9], byte[0xC3], *family.ids("⟦</think>⟧")]
    ids += [byte[0xA9], byte[0xC3], *family.ids("a"), byte[0xC3]]
    frames = frames_of(family, bare_prompt(family), [[id] for id in ids])
    assert summary(fold(frames)) == ("é�", "��a�", [])
    assert frames[1].text == "é"


@each()
def test_o14_characters_of_several_tokens(family):
    assert read(family, answer(family, "𝔘 🫎 ꙮ 語")).content == "𝔘 🫎 ꙮ 語"


@each(*THINK_PAIR)
def test_o15_stop_strings_apply_to_the_answer_only(family):
    marked = THINK[family.format].format("Paris") + "To Par" + CALL[family.format] + "is, Parma, Paris, Rome"
    prompt = bare_prompt(family, stop=["Paris", "Rome"])
    reply = read(family, marked, prompt=prompt)
    assert summary(reply) == ("Paris", "To Paris, Parma, ", [WEATHER])
    assert "Rome" not in reply.raw_text


@each("plain")
def test_o15_a_partial_match_is_held_back(family):
    frames = stream(family, "a ST b STOP c", stop="STOP")
    assert (fold(frames).content, frames[-1].finish_reason) == ("a ST b ", "stop")
    assert read(family, "a STO", prompt=bare_prompt(family, stop="STOP"), stop=False).content == "a STO"


@each("qwen3")
def test_o15_endless_newlines_meet_their_stop_string(family):
    parser = family.codec.parser(bare_prompt(family, stop="\n\n"))
    frames = parser.feed(family.ids("a" + "\n" * 40, by_letter=True))
    assert parser.finished and fold(frames + parser.finish()).content == "a"


@each("qwen3")
def test_text_that_keeps_starting_a_call_is_not_held_or_read_again(family):
    text = '{"name": ' * 3000
    frames = family.codec.parser(bare_prompt(family)).feed(family.ids(text + "x"))
    assert frames[-1].text == text + "x"


@each("qwen3")
def test_ids_may_be_a_tensor_and_a_finished_parser_takes_no_more(family):
    parser = family.codec.parser(bare_prompt(family))
    frames = parser.feed(torch.tensor(family.ids(CALL["qwen3"]))) + parser.finish("stop")
    assert summary(fold(frames)) == ("", "", [WEATHER])
    assert parser.feed(family.ids("more")) + parser.finish() == []


@each(*CALLERS)
def test_a1_frame_shapes(family):
    thought = THINK.get(family.format, "\n").format("x")
    frames = stream(family, thought + "\n\n" + CALL[family.format] + "\n")
    assert [frame.seq for frame in frames] == list(range(len(frames)))
    assert all(frame.text for frame in frames if hasattr(frame, "text"))
    kinds = [frame.type for frame in frames if not isinstance(frame, ToolArgs | Reasoning)]
    assert kinds == ["start", "tool_call", "tool_end", "done"]


@each(*CALLERS)
def test_a2_the_name_comes_early_and_strings_stream(family):
    head = CALL[family.format].partition("Paris")[0]
    parser = family.codec.parser(bare_prompt(family))
    assert [frame.name for frame in parser.feed(family.ids(head)) if isinstance(frame, ToolCall)] == [
        "get_weather"
    ]
    parser.feed(family.ids("x"))
    for id in family.ids(" weather in Paris" * 20):
        assert [type(frame) for frame in parser.feed([id])] == [ToolArgs]


@each("qwen3")
def test_foreign_control_tokens_are_spelled_and_ignored_stops_are_dropped(family):
    reply = read(family, "a⟦<|im_end|>⟧b⟦<|im_start|>⟧c", ignore_eos=True)
    assert (reply.content, reply.finish_reason) == ("ab<|im_start|>c", "length")
