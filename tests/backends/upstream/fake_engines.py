"""Fake servers that follow the source of vLLM 0.33 and SGLang 0.5.23, and generate scripted tokens."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from llguidance import LLMatcher, grammar_from

from streamsvc.backends.local.messages import EngineOptions
from streamsvc.backends.upstream import UpstreamOptions
from streamsvc.pipeline.model_files import CodecOptions
from streamsvc.pipeline.startup import ServiceOptions, open_pipeline
from tests.families import Family

HANG = "hang"  # in place of an event: the stream goes silent
DROP = "drop"  # in place of an event: the connection is reset


class FakeEngine:
    """A request is answered by the next of `upcoming`, or else with `script`.

    An answer is a status with a body, or a list of events, among which `HANG` and `DROP` may be.
    """

    def __init__(self, marked="Hi⟦<|im_end|>⟧", *, key=None, **settings):
        self.family = Family("tiny-qwen3")
        self.script = self.family.ids(marked)
        self.key = key
        self.settings = settings
        self.detokenize = lambda ids: self.family.tokenizer.decode(ids)
        self.healthy = True
        self.upcoming = []
        self.bodies = []  # of the requests to generate so far
        self.open_streams = 0

    async def handle(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if not self.healthy:
            return web.Response(status=503)
        if request.path == "/v1/models":
            card = {"id": "theirs", "owned_by": self.settings.get("owner", self.kind), "max_model_len": 4096}
            return web.json_response({"data": [card]})
        if request.path == "/detokenize":
            return web.json_response(
                {self.detokenized_key: self.detokenize((await request.json())["tokens"])}
            )
        if request.path != self.path:
            return web.json_response(self.pages[request.path])
        body = await request.json()
        self.bodies.append(body)
        answer = self.upcoming.pop(0) if self.upcoming else self.answer(body)
        if isinstance(answer, tuple):
            return web.json_response(answer[1], status=answer[0])
        return await self._stream(request, answer)

    def tokens(self, limit, stop_ids):
        """Each id that is generated, with its finish reason."""
        for count, id in enumerate(self.script, 1):
            if id in stop_ids:
                yield id, "stop"
                return
            if count in (limit, len(self.script)):
                yield id, "length"
                return
            yield id, None

    async def _stream(self, request, events):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.open_streams += 1
        try:
            await response.prepare(request)
            await response.write(b": ping\n\n")
            for event in events:
                if event == HANG:
                    await asyncio.Future()
                if event == DROP:
                    await asyncio.sleep(0.05)
                    request.transport.abort()
                    return response
                line = f"data: {json.dumps(event)}\n\n".encode()
                await response.write(line[:9])
                await response.write(line[9:])
            await response.write(b"data: [DONE]\n\n")
            return response
        finally:
            self.open_streams -= 1


def _check_grammar(source):
    assert not LLMatcher.validate_grammar(grammar_from("grammar", source))


class Vllm(FakeEngine):
    kind = "vllm"
    path = "/v1/completions"
    detokenized_key = "prompt"

    @property
    def pages(self):
        return {"/health": None}

    @staticmethod
    def chunk(ids, finish=None, count=0, **more):
        return {"choices": [{"index": 0, "text": "", "token_ids": ids, "finish_reason": finish} | more]}

    def answer(self, body):
        assert body["model"] == "theirs"
        assert body["return_token_ids"] is True
        assert body["top_k"] >= 0
        if "structured_outputs" in body:
            _check_grammar(body["structured_outputs"]["grammar"])
        events = [self.chunk([], prompt_token_ids=body["prompt"])]
        for id, finish in self.tokens(body.get("max_tokens", 16), body["stop_token_ids"]):
            scores = {
                "token_logprobs": [-1.0],
                "top_logprobs": [{f"token_id:{id}": -1.0, "token_id:7": -0.5}],
            }
            events.append(self.chunk([id], finish, logprobs=scores if "logprobs" in body else None))
        return [*events, {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 3}}}]


class Sglang(FakeEngine):
    kind = "sglang"
    path = "/generate"
    detokenized_key = "text"
    _KEYS = frozenset(
        {"max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"}
        | {"frequency_penalty", "logit_bias", "stop_token_ids", "ignore_eos", "sampling_seed", "ebnf"}
    )

    @property
    def pages(self):
        return {"/ready": None, "/server_info": {"max_req_input_len": 4090} | self.settings}

    @staticmethod
    def chunk(ids, finish=None, count=None, **more):
        finish = {"type": finish} if isinstance(finish, str) else finish
        meta = {"completion_tokens": count or len(ids), "cached_tokens": 3, "finish_reason": finish}
        return {"output_ids": ids, "meta_info": meta | more}

    def answer(self, body):
        params = body["sampling_params"]
        if not params.keys() <= self._KEYS or params["top_k"] == 0:
            return 400, {"error": "bad sampling_params"}
        if "ebnf" in params:
            _check_grammar(params["ebnf"])
        events = []
        ids = []
        for id, finish in self.tokens(params.get("max_new_tokens", 128), params["stop_token_ids"]):
            ids.append(id)
            sent = [id] if self.settings.get("incremental_streaming_output") else list(ids)
            scores = {
                "output_token_logprobs": [[-1.0, id, None] for id in sent],
                "output_top_logprobs": [[[-1.0, id, None], [-0.5, 7, None]] for id in sent],
            }
            events.append(self.chunk(sent, finish, len(ids), **scores if "return_logprob" in body else {}))
        return events


@asynccontextmanager
async def running(fake):
    server = web.Server(fake.handle, handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        with suppress(asyncio.CancelledError):
            await runner.cleanup()


def in_front_of(url, folder, max_model_len=None, **options):
    engine = EngineOptions(max_model_len=max_model_len)
    upstream = UpstreamOptions(url, **options)
    return open_pipeline(ServiceOptions(folder, "ours", CodecOptions(), engine, upstream))


@asynccontextmanager
async def pipeline_over(fake, **options):
    async with running(fake) as url, in_front_of(url, fake.family.folder, **options) as pipeline:
        yield pipeline
