"""What parsing a token and encoding a long prompt cost. Needs no weights.

python -m loadtest.benchmarks.codec MODEL...
"""

import argparse
import inspect
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

from transformers import AutoTokenizer

from streamsvc import ChatCodec
from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.protocol.request import Json, parse_request

OUTPUT_TOKENS, PROMPT_TOKENS, WINDOW, ROUNDS = 100_000, 30_000, 4000, 9

# Source code, since its quotes, brackets and newlines are what makes a call's syntax work hardest.
SAMPLE = inspect.getsource(json.decoder)
QUESTION: Json = {"role": "user", "content": "Write it."}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": SCHEMA}}]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def parse_costs(codec: ChatCodec, message: Json) -> tuple[float, float]:
    """Microseconds a token, fed one at a time, from token 100 and from token 100,000 of a reply."""
    opened = codec.encode([QUESTION]).ids
    whole = codec.encode([QUESTION, {"role": "assistant", **message}], add_generation_prompt=False).ids
    shared = shared_length(opened, whole)
    prompt = Prompt(whole[:shared], parse_request({"messages": [QUESTION], "tools": TOOLS}))
    chunks = [[id] for id in whole[shared:]]
    if len(chunks) < OUTPUT_TOKENS + WINDOW:  # the template leaves this field out
        raise LookupError

    def feed(parse: Callable[[list[int]], object], start: int, end: int) -> None:
        for chunk in chunks[start:end]:
            parse(chunk)

    early, late = [], []
    for _ in range(ROUNDS):
        run = partial(feed, codec.parser(prompt).feed)
        run(0, 100)
        early.append(seconds(partial(run, 100, 100 + WINDOW)))
        run(100 + WINDOW, OUTPUT_TOKENS)
        late.append(seconds(partial(run, OUTPUT_TOKENS, OUTPUT_TOKENS + WINDOW)))
    return median(early) / WINDOW * 1e6, median(late) / WINDOW * 1e6


def encode_ratio(codec: ChatCodec, tokenizer: Any, text: str, turns: int) -> tuple[float, float]:
    """Our milliseconds, and their ratio to `apply_chat_template`'s, with `text` spread over some turns."""
    size = len(text) // turns
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": text[n * size : (n + 1) * size]}
        for n in range(turns)
    ]
    ours = partial(codec.encode, messages)
    theirs = partial(tokenizer.apply_chat_template, messages, add_generation_prompt=True, return_dict=False)
    if ours().ids != theirs():
        raise SystemExit("the ids differ from the reference's")
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    return median(a for a, _ in pairs) * 1e3, median(a / b for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    for model in parser.parse_args().models:
        codec, tokenizer = ChatCodec(model), AutoTokenizer.from_pretrained(model)
        per_token = len(SAMPLE) / len(tokenizer.encode(SAMPLE))
        text = (SAMPLE * 100)[: int(per_token * OUTPUT_TOKENS * 1.1)]
        call = {"function": {"name": "write", "arguments": {"text": text}}}
        fields: dict[str, Json] = {"reasoning": {"reasoning": text}, "answer": {"content": text}}
        print(f"{model} ({codec.format})")
        if codec.format != "plain":
            fields["argument"] = {"tool_calls": [call]}
        for name, message in fields.items():
            with suppress(LookupError):
                print(
                    "  parse {:9}  {:.2f} µs at token 100, {:.2f} µs at token 100,000".format(
                        name, *parse_costs(codec, message)
                    )
                )
        for turns in (1, 301):
            cost, ratio = encode_ratio(codec, tokenizer, text[: int(per_token * PROMPT_TOKENS)], turns)
            print(f"  encode {turns:3} turns  {cost:.0f} ms, {ratio:.2f} of apply_chat_template")


if __name__ == "__main__":
    main()
