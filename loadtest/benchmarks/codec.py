"""Times the parsing of a token and the encoding of a long prompt. It needs no weights.

python -m loadtest.benchmarks.codec MODEL...
"""

import argparse
import inspect
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from statistics import median
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from streamsvc import ChatCodec
from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.protocol.request import Json, parse_request

# Parsing is timed over a window of tokens at two places in one reply, to show that its cost doesn't grow.
_EARLY_TOKEN = 100
_LATE_TOKEN = 100_000
_WINDOW_TOKENS = 4000

_PROMPT_TOKENS = 30_000
_ROUNDS = 9

# The text is source code, since quotes, brackets and newlines are the most work for a tool call's parser.
SAMPLE_TEXT = inspect.getsource(json.decoder)
QUESTION: Json = {"role": "user", "content": "Write it."}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": SCHEMA}}]


class _ParseCost(NamedTuple):
    """In microseconds a token."""

    early: float
    late: float


class _EncodeCost(NamedTuple):
    milliseconds: float
    ratio: float  # to the time of `apply_chat_template`


def alternating_messages(texts: list[str]) -> list[Json]:
    roles = cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _parse_cost(codec: ChatCodec, reply: Json) -> _ParseCost | None:
    """Feed a reply to the parser one token at a time. Return None if the template leaves its text out."""
    question_ids = codec.encode([QUESTION]).ids
    answered_ids = codec.encode([QUESTION, {"role": "assistant", **reply}], add_generation_prompt=False).ids
    prompt_length = shared_length(question_ids, answered_ids)
    prompt = Prompt(answered_ids[:prompt_length], parse_request({"messages": [QUESTION], "tools": TOOLS}))
    steps = [[id] for id in answered_ids[prompt_length:]]
    if len(steps) < _LATE_TOKEN + _WINDOW_TOKENS:
        return None

    def seconds_to_feed(feed: Callable[[list[int]], object], first: int, end: int) -> float:
        start = time.perf_counter()
        for step in steps[first:end]:
            feed(step)
        return time.perf_counter() - start

    early = []
    late = []
    for _ in range(_ROUNDS):
        feed = codec.parser(prompt).feed
        seconds_to_feed(feed, 0, _EARLY_TOKEN)
        early.append(seconds_to_feed(feed, _EARLY_TOKEN, _EARLY_TOKEN + _WINDOW_TOKENS))
        seconds_to_feed(feed, _EARLY_TOKEN + _WINDOW_TOKENS, _LATE_TOKEN)
        late.append(seconds_to_feed(feed, _LATE_TOKEN, _LATE_TOKEN + _WINDOW_TOKENS))
    return _ParseCost(early=median(early) / _WINDOW_TOKENS * 1e6, late=median(late) / _WINDOW_TOKENS * 1e6)


def _encode_cost(codec: ChatCodec, tokenizer: Any, text: str, turns: int) -> _EncodeCost:
    """Encode `text`, cut into this many messages."""
    length = len(text) // turns
    messages = alternating_messages([text[n * length : (n + 1) * length] for n in range(turns)])
    ours = partial(codec.encode, messages)
    theirs = partial(tokenizer.apply_chat_template, messages, add_generation_prompt=True, return_dict=False)
    if ours().ids != theirs():
        sys.exit("the ids differ from the reference's")

    our_seconds = []
    ratios = []
    for _ in range(_ROUNDS):
        seconds = _seconds(ours)
        our_seconds.append(seconds)
        ratios.append(seconds / _seconds(theirs))
    return _EncodeCost(milliseconds=median(our_seconds) * 1e3, ratio=median(ratios))


def _print_costs(model: str) -> None:
    codec = ChatCodec(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    characters_per_token = len(SAMPLE_TEXT) / len(tokenizer.encode(SAMPLE_TEXT))
    text = (SAMPLE_TEXT * 100)[: int(characters_per_token * _LATE_TOKEN * 1.1)]
    print(f"{model} ({codec.format})")

    replies: dict[str, Json] = {"reasoning": {"reasoning": text}, "answer": {"content": text}}
    if codec.format != "plain":
        call = {"function": {"name": "write", "arguments": {"text": text}}}
        replies["argument"] = {"tool_calls": [call]}
    for name, reply in replies.items():
        if parse := _parse_cost(codec, reply):
            print(
                f"  parse {name:9}  {parse.early:.2f} µs at token {_EARLY_TOKEN},"
                f" {parse.late:.2f} µs at token {_LATE_TOKEN:,}"
            )

    prompt_text = text[: int(characters_per_token * _PROMPT_TOKENS)]
    for turns in (1, 301):
        encode = _encode_cost(codec, tokenizer, prompt_text, turns)
        cost = f"{encode.milliseconds:.0f} ms, {encode.ratio:.2f} of apply_chat_template"
        print(f"  encode {turns:3} turns  {cost}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    for model in parser.parse_args().models:
        _print_costs(model)


if __name__ == "__main__":
    main()
