"""Seeded conversations. Each starts with words of its own, so that a prefix cache gains nothing by chance."""

import random
from collections.abc import Generator
from typing import Literal

from msgspec import Struct

from streamsvc.protocol.request import Json

Kind = Literal["fixed", "mixed", "agent"]
Conversation = Generator[Json, str, None]  # gives each request, and is sent its answer

# One token each, after a space, in every common vocabulary.
_WORDS = """time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work night point home water
room mother area money story fact month book eye job word business side kind head house friend father
power hour game line end law car city name team minute idea body back face level office door health"""
_VOCABULARY = _WORDS.split()


class Workload(Struct, frozen=True):
    kind: Kind = "fixed"
    prompt_tokens: int = 128  # the template's included. For agents, the system prompt that they all share.
    output_tokens: int = 128
    turns: int = 4  # of an agent
    fields: Json = {}  # added to every request

    def conversation(self, seed: str, index: int, template_tokens: int) -> Conversation:
        rng, prompt_tokens, output_tokens = (
            random.Random(f"{seed}/{index}"),
            self.prompt_tokens,
            self.output_tokens,
        )
        if self.kind == "mixed":  # from a quarter to four times the figure, evenly on a log scale
            prompt_tokens, output_tokens = (
                round(n * 4 ** rng.uniform(-1, 1)) for n in (prompt_tokens, output_tokens)
            )
        words = max(prompt_tokens - template_tokens, 2)
        if self.kind == "agent":
            messages = opening(prose(random.Random(seed), words), prose(rng, 32))
        else:
            messages = opening(prose(rng, words // 2), prose(rng, words - words // 2))
        for _ in range(self.turns if self.kind == "agent" else 1):
            limits = {"max_tokens": max(output_tokens, 1), "ignore_eos": True, "temperature": 0}
            answer = yield limits | self.fields | {"messages": messages}
            turn = [{"role": "assistant", "content": answer}, {"role": "user", "content": prose(rng, 32)}]
            messages = messages + turn


def opening(system: str, user: str) -> list[Json]:
    """With no system message, many templates write one of their own, which every prompt would share."""
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_VOCABULARY, k=words))
