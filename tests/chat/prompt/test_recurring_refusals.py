"""Clients resend their history and settings, so a refusal of any of these would recur on every turn."""

import pytest

from streamsvc import ChatCodec, RequestError
from tests.families import assistant, call, having, only, result, system, tool, user
from tests.tiny import write_tokenizer

TEXT = {"type": "text", "text": "Hello"}
LOOP = [assistant("", call({"city": "Aville"}), reasoning="Plan"), result("Sunny")]


@having()
def test_a_history_with_no_user(family):
    for tools in (None, [tool()] if family.takes_tools else None):
        for messages, words in [
            ([system("Watch")], ["Watch"]),
            ([system("Watch"), assistant("Ready")], ["Watch", "Ready"]),
            ([system("Watch"), *LOOP], ["Watch", "Aville", "Sunny"]),
            ([system("Watch"), *LOOP, user("And?")], ["Watch", "Aville", "Sunny", "And?"]),
            (LOOP, ["Aville", "Sunny"]),
            ([result("Sunny")], ["Sunny"]),
        ]:
            prompt = family.prompt(messages, tools=tools)
            assert [word for word in words if word in prompt] == words
    assert family.prompt([system("Watch"), assistant("So")], continue_final_message=True).endswith("So")


@having("qwen3-xml")
def test_the_missing_user_comes_first_so_that_the_loop_keeps_its_reasoning(family):
    prompt = family.codec.encode([system("Watch"), *LOOP])
    assert prompt.ids == family.codec.encode([system("Watch"), user(""), *LOOP]).ids
    assert "Plan" in family.marked(prompt.ids)
    greeting = [system("Watch"), assistant("Ready"), user("Go")]
    assert family.codec.encode(greeting).ids == family.reference(greeting)


@having("qwen3", "glm", "harmony", "gemma4")
def test_a_template_that_needs_no_user_gets_none(family):
    assert family.codec.encode([system("Watch")]).ids == family.reference([system("Watch")])


@only("tiny-qwen3-xml", "qwen3.5")
def test_a_thinking_part_is_reasoning(family):
    def prompt(content, **fields):
        return family.prompt([user("Hi"), assistant(content, call({}), **fields), result("ok")])

    plan = "Plan </think>"
    expected = prompt("Hello", reasoning_content=plan)
    assert plan in expected
    for part in [
        {"type": "thinking", "thinking": plan, "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Plan "}, "</think>"]},
        {"type": "thinking", "text": plan},
        {"type": "think", "think": plan},
        {"type": "reasoning", "text": plan},
        {"type": "reasoning", "reasoning": plan},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": plan}]},
        {"type": "reasoning_text", "text": plan},
        {"type": "reasoning_content", "reasoning_content": {"text": plan}},
    ]:
        assert prompt([part, TEXT]) == expected
        assert prompt([part, TEXT], reasoning=plan) == expected
        assert prompt([part, TEXT], reasoning="First") == prompt("Hello", reasoning=f"First\n\n{plan}")
    for part in [{"type": "redacted_thinking", "data": "x"}, {"type": "reasoning", "summary": []}]:
        assert prompt([part, TEXT]) == prompt("Hello")
    assert prompt([{"type": "refusal", "refusal": "No"}]) == prompt("No")


@only("tiny-qwen3")
def test_a_thinking_part_must_be_an_assistants_text(family):
    with pytest.raises(RequestError, match=r"messages\[0\] has a part of type 'thinking'"):
        family.prompt([user([{"type": "thinking", "thinking": "Plan"}])])
    with pytest.raises(RequestError, match=r"messages\[1\] has a thinking part"):
        family.prompt([user("Hi"), assistant([{"type": "thinking", "thinking": 5}])])


@only("qwen3.5/qwen3.8")
def test_the_nearest_effort_is_taken(family):
    nearest = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    for effort, taken in nearest.items():
        expected = family.reference([user("Hi")], {"reasoning_effort": taken})
        variables = {"reasoning_effort": effort}
        assert family.codec.encode([user("Hi")], reasoning_effort=effort).ids == expected
        assert family.codec.encode([user("Hi")], chat_template_kwargs=variables).ids == expected


def test_the_efforts_are_learnt_from_the_template(tmp_path):
    template = (
        "{% if reasoning_effort | default('low') not in ('none', 'low', 'high') %}"
        "{{ raise_exception('use low or high') }}{% endif %}"
        "{{ reasoning_effort }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    tokenizer = write_tokenizer(tmp_path, ["<s>", "<|end|>"], template=template)
    codec = ChatCodec(tmp_path)
    for effort, taken in {"none": "none", "minimal": "low", "medium": "high", "max": "high"}.items():
        assert tokenizer.decode(codec.encode([user("!")], reasoning_effort=effort).ids) == f"{taken}!"
    with pytest.raises(RequestError, match="use low or high"):
        codec.encode([user("!")], reasoning_effort="plenty")
