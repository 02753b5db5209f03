"""A long tool loop over the Responses API, chained by `previous_response_id` and then resent whole.

python -m loadtest.benchmarks.agent MODEL

A call is required in each turn, so random weights will do.
"""

import argparse
import json
import random
import sys
from statistics import median
from typing import NamedTuple

import uvloop
from websockets.asyncio.client import ClientConnection, connect

from loadtest.servers import Server, start
from loadtest.workloads import prose
from streamsvc import ChatCodec
from streamsvc.chat.prompt.samples import CALL, QUESTION, RESULT
from streamsvc.protocol.request import Json
from streamsvc_kernels.constants import PAGE_SIZE

_WAITED = "time_to_first_token_seconds_sum"
_PLACE = {"type": "string", "pattern": "^[a-z ]{20,40}$"}
_SCHEMA = {"type": "object", "properties": {"place": _PLACE}, "required": ["place"]}
_TOOL = {"type": "function", "name": "look", "description": "Looks.", "parameters": _SCHEMA, "strict": True}


class Turn(NamedTuple):
    first_token: float  # seconds, by the server's metric: a call's first tokens make no event
    prefilled: int
    new: int  # the prompt's tokens, less the last turn's prompt and output
    sent_bytes: int


async def _create(socket: ClientConnection, body: Json) -> tuple[Json, int]:
    await socket.send(sent := json.dumps(body | {"type": "response.create"}))
    while True:
        match event := json.loads(await socket.recv()):
            case {"type": "response.completed", "response": response}:
                return response, len(sent)
            case {"type": "error" | "response.failed" | "response.incomplete"}:
                sys.exit(f"a turn failed: {event}")


def wrong_stops(model: str) -> set[int]:
    """Random weights would as soon end a call on one of these, after which its ids can't stand."""
    codec = ChatCodec(model)
    return set(codec.stop_ids).difference(codec.encode([QUESTION, CALL, RESULT]).ids)


async def tool_loop(
    server: Server, banned: set[int], history_tokens: int, turns: int, *, chained: bool
) -> list[Turn]:
    """Those after the first, which prefills the history."""
    rng, measured, length = random.Random(0), [], 0
    items: list[Json] = [{"role": "user", "content": prose(rng, history_tokens)}]
    body: Json = {"tools": [_TOOL], "tool_choice": {"type": "function", "name": "look"}, "thinking_budget": 8}
    body["logit_bias"] = dict.fromkeys(banned, -100)
    async with connect(f"ws://{server.address}/v1/responses") as socket:
        for _ in range(turns + 1):
            sampling = {"temperature": 1, "seed": rng.randrange(2**31) + chained}
            before = (await server.metrics())[_WAITED]
            response, sent = await _create(socket, body | sampling | {"input": items})
            first_token = (await server.metrics())[_WAITED] - before
            usage = response["usage"]
            prompt, cached = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
            measured.append(Turn(first_token, prompt - cached, prompt - length, sent))
            length, call = usage["total_tokens"], response["output"][-1]
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": prose(rng, 20)}
            items = [result] if chained else [*items, *response["output"], result]
            body["previous_response_id"] = response["id"] if chained else None
    return measured[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="one that takes tools")
    parser.add_argument("--history-tokens", type=int, default=6000)
    parser.add_argument("--turns", type=int, default=20)
    args = parser.parse_args()
    banned = wrong_stops(args.model)
    with start("streamsvc", "serve", args.model, "--max-model-len", "16384") as server:
        for name, chained in (("chained", True), ("resent", False)):
            turns = uvloop.run(tool_loop(server, banned, args.history_tokens, args.turns, chained=chained))
            seconds, prefilled, _, sent = map(median, zip(*turns, strict=True))
            print(f"{name}: {seconds * 1e3:.0f} ms, {prefilled:g} tokens prefilled, {sent:g} bytes sent")
            again = max(turn.prefilled - turn.new for turn in turns)
            if chained:
                print(f"  at most {again} of those tokens were not new")
            if chained and again > PAGE_SIZE:
                sys.exit("FAILED: that is more than a page")


if __name__ == "__main__":
    main()
