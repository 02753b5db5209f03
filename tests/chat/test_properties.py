"""Seeded random tests of the promise, on every family."""

import json
import random

from streamsvc import fold
from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.protocol.request import parse_request
from tests.chat.outputs import CALL, STOP, THINK, anonymous, bare_prompt, frames_of, summary
from tests.families import WITHOUT_PAST_CALLS, assistant, call, having, result, system, tool, user

WORDS = [
    "the",
    "Paris",
    "é",
    "語",
    "😀",
    "42",
    "7",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    ".",
    ",",
    ":",
    '"',
    "\\",
    "{",
    "}",
]
WORDS += [
    "[",
    "]",
    "<",
    ">",
    "|",
    "/",
    "None",
    "true",
    "thought",
    "call:",
    "</parameter>",
    "<function=",
    "{{ 1 }}",
]


def text(rng, words=WORDS, *, edges="x"):
    """Templates trim, so the ends are letters unless `edges` is empty."""
    return edges + "".join(rng.choices(words, k=rng.randint(1, 8))) + edges


def hostile_words(family, rng):
    tokens = [token for token in family.control if "▁" not in token or family.format == "deepseek"]
    tokens = rng.sample(tokens, min(len(tokens), 40)) + family.controls(family.codec.encode([user("a")]).ids)
    return WORDS + tokens * 2 + [token[:-1] for token in tokens] + [token[1:] for token in tokens]


def conversation(family, fill):
    """One fixed shape, with `fill()` in every field that a client can write."""
    name, key = fill(), fill()
    messages = [
        system(fill()),
        user(fill()),
        assistant(fill(), reasoning_content=fill()),
        user([{"type": "text", "text": fill()}, {"type": "text", "text": fill()}]) | {"name": fill()},
        assistant(
            fill(), call({key: fill(), "deep": [{fill(): fill()}]}, name=name), reasoning_content=fill()
        ),
        result(fill()),
    ]
    tools = [tool(name, fill(), **{key: {"type": "string", "description": fill(), "enum": [fill()]}})]
    variables = {"model_identity": fill(), "date_string": fill(), "enable_thinking": True}
    return family.codec.encode(
        messages, tools=tools if family.takes_tools else None, chat_template_kwargs=variables
    ).ids


@having()
def test_any_text_in_any_field_leaves_the_control_ids_alone_and_survives(family):
    rng, labels = random.Random(1), iter(range(100))
    harmless = conversation(family, lambda: f"field{next(labels)}x")
    shown = [f"field{n}x" in family.marked(harmless) for n in range(next(labels))]
    assert sum(shown) >= 12
    words = hostile_words(family, rng)
    for _ in range(40):
        texts = [text(rng, words) for _ in shown]
        ids = conversation(family, iter(texts).__next__)
        assert family.controls(ids) == family.controls(harmless)
        prompt = family.marked(ids)
        for sent in (sent for sent, is_shown in zip(texts, shown, strict=True) if is_shown):
            assert sent in prompt or json.dumps(sent, ensure_ascii=False)[1:-1] in prompt


@having()
def test_text_without_literals_gives_the_reference_ids(family):
    rng = random.Random(2)
    for _ in range(40):
        messages = [system(text(rng, edges=""))] * rng.randint(0, 1)
        for _ in range(rng.randint(0, 3)):
            messages.append(user(text(rng, edges="")))
            if family.name not in WITHOUT_PAST_CALLS and rng.random() < 0.5:
                arguments = {"days": 2, "city": text(rng, edges="")}
                made = call(json.dumps(arguments) if family.format == "deepseek" else arguments)
                messages += [assistant("", made, reasoning_content=text(rng)), result(text(rng, edges=""))]
            messages.append(
                assistant(
                    text(rng, edges=""), **{"reasoning_content": text(rng)} if rng.random() < 0.5 else {}
                )
            )
        messages = messages[: len(messages) - rng.randint(0, 1)] if len(messages) > 2 else messages
        if not messages or messages[-1]["role"] != "tool":
            messages.append(user(text(rng, edges="")))
        options = {
            "tools": [tool(description=text(rng))] if family.takes_tools and rng.random() < 0.5 else None,
            "chat_template_kwargs": dict.fromkeys(
                rng.choice([[], ["enable_thinking", "thinking"]]), rng.random() < 0.5
            ),
        }
        assert family.codec.encode(messages, **options).ids == family.reference(messages, **options)


def value(rng, words, depth=0):
    kinds = [
        ("string", lambda: text(rng, words, edges="")),
        ("string", lambda: rng.choice(["", "007", "null", "2"])),
        ("integer", lambda: rng.randint(-99, 99)),
        ("number", lambda: rng.random()),
        ("boolean", lambda: rng.random() < 0.5),
        ("null", lambda: None),
        ("array", lambda: [value(rng, words, depth + 1)[1] for _ in range(rng.randint(0, 3))]),
        ("object", lambda: {f"k{n}": value(rng, words, depth + 1)[1] for n in range(rng.randint(0, 3))}),
    ]
    kind, make = rng.choice(kinds[:6] if depth > 1 else kinds)
    return kind, make()


def random_turn(family, rng):
    """A message of a shape that the family can express, its prompt, and its ids by the template."""
    words, format = hostile_words(family, rng), family.format
    most = {"plain": 0, "harmony": 1, "llama3": 1}.get(format, 3)
    typed = [
        {f"p{n}": value(rng, words) for n in range(rng.randint(0, 4))} for _ in range(rng.randint(0, most))
    ]
    tools = [
        tool(f"fs.tool-{n}", **{key: {"type": kind} for key, (kind, _) in t.items()})
        for n, t in enumerate(typed)
    ]
    calls = [(f"fs.tool-{n}", {key: item for key, (_, item) in t.items()}) for n, t in enumerate(typed)]
    beside = format in ("qwen3", "qwen3-xml", "glm", "deepseek") and rng.random() < 0.5
    content = text(rng, words) if beside or not calls else ""
    thinks = format in THINK and format != "deepseek" and (calls or format != "gemma4") and rng.random() < 0.7
    reasoning = text(rng, words) if thinks else ""

    made = [call(arguments, f"id{n}", name) for n, (name, arguments) in enumerate(calls)]
    message = assistant(content, *made, **{"reasoning_content": reasoning} if reasoning else {})
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    opened = family.codec.encode([user("Hi")], **options).ids
    whole = family.codec.encode([user("Hi"), message], add_generation_prompt=False, **options).ids
    shared = next((n for n, (a, b) in enumerate(zip(opened, whole, strict=False)) if a != b), len(opened))
    prompt = Prompt(whole[:shared], parse_request({"messages": [user("Hi")], "tools": tools}))
    return (reasoning, content, calls), prompt, [*whole[shared:], min(family.codec.stop_ids)]


@having()
def test_a_message_rendered_by_its_template_parses_back(family):
    rng = random.Random(3)
    for _ in range(150):
        expected, prompt, ids = random_turn(family, rng)
        reply = family.codec.parse(prompt, ids)
        assert summary(reply) == expected, family.marked(ids)
        assert reply.finish_reason == ("tool_calls" if expected[2] else "stop")


@having()
def test_every_chunking_and_cut_point_agrees_with_the_whole(family):
    rng = random.Random(4)
    for _ in range(12):
        _, prompt, ids = random_turn(family, rng)
        whole = anonymous(fold(frames_of(family, prompt, [ids])))
        assert anonymous(fold(frames_of(family, prompt, [[id] for id in ids]))) == whole
        for cut in range(len(ids)):
            assert anonymous(fold(frames_of(family, prompt, [ids[:cut], ids[cut:]]))) == whole

            # What was streamed before the cut is a prefix of the whole. The flush may add held text.
            parser = family.codec.parser(prompt)
            streamed, flushed = parser.feed(ids[:cut]), parser.finish("length")
            part, ended = fold([*streamed, flushed[-1]]), fold(streamed + flushed)
            assert whole.reasoning.startswith(part.reasoning) and whole.content.startswith(part.content)
            for made, full in zip(ended.tool_calls, whole.tool_calls, strict=False):
                assert made.name == full.name and full.arguments.startswith(made.arguments.rstrip("\ufffd"))
                assert made.complete == (made.arguments == full.arguments)


@having(variants=False)
def test_arbitrary_ids_never_raise_or_hang(family):
    rng, size = random.Random(5), len(family.tokenizer)
    sample = family.ids(THINK.get(family.format, "").format("a") + CALL.get(family.format, "text"))
    pool = [id for id in sample * 2 + family.ids("".join(WORDS)) if id not in family.codec.stop_ids]
    pool += [*rng.choices(range(size), k=15), size + 7, -1, 2**40]
    prompt = bare_prompt(family, stop="7.")
    for _ in range(1500):
        ids = rng.choices(pool, k=rng.randint(0, 40))
        if rng.random() < 0.7:  # a real output, damaged
            ids = sample * rng.randint(1, 2)
            for _ in range(rng.randint(1, 4)):
                at = rng.randrange(len(ids) + 1)
                ids[at : at + rng.randint(0, 2)] = rng.choices(pool, k=rng.randint(0, 2))
        ids += [family.control[STOP[family.format]]] * rng.randint(0, 1)
        frames = frames_of(family, prompt, [[id] for id in ids])
        assert [frame.seq for frame in frames] == list(range(len(frames)))
        reply = anonymous(fold(frames))
        assert reply == anonymous(fold(frames_of(family, prompt, [ids])))
        assert all(isinstance(json.loads(made.arguments), dict) for made in reply.tool_calls if made.complete)
