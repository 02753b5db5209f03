"""SGLang, through `/generate`."""

import logging
from typing import Any

import msgspec
from msgspec import Struct

from streamsvc.backends.interface import Job, Output
from streamsvc.backends.upstream.dialect import GRAMMARS, Dialect, Reader, common_sampling, likeliest
from streamsvc.backends.upstream.link import failure, reported
from streamsvc.protocol.request import Json

log = logging.getLogger(__name__)


class _Settings(Struct):
    max_req_input_len: int | None = None
    grammar_backend: str | None = None
    reasoning_parser: str | None = None
    incremental_streaming_output: bool = False
    enable_deterministic_inference: bool = False


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Score(Struct, array_like=True):
    logprob: float
    id: int


class _Meta(Struct):
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Score] = []
    output_top_logprobs: list[list[_Score] | None] = []


class _Chunk(Struct):
    output_ids: list[int] = []
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


class _Spelling(Struct):
    text: str


_decode = msgspec.json.Decoder(_Chunk).decode


class Sglang(Dialect):
    name, generate_path = "SGLang", "/generate"
    health_path = "/ready"  # `/health` generates a token, and takes a second

    async def learn(self) -> int | None:
        self._settings = settings = await self.link.fetch("/server_info", _Settings)
        if not settings.incremental_streaming_output:
            log.warning("SGLang resends all ids with each one: start it with --incremental-streaming-output")
        return min(filter(None, (self.card.max_model_len, settings.max_req_input_len)), default=None)

    async def spell(self, ids: list[int]) -> str:
        body = {"tokens": ids, "skip_special_tokens": False}
        return (await self.link.fetch("/detokenize", _Spelling, body)).text

    def body(self, job: Job) -> Json:
        sampling, settings = job.sampling, self._settings
        params = common_sampling(sampling) | {
            "max_new_tokens": job.max_tokens,
            "stop_token_ids": sorted(job.stop_ids),
            "ignore_eos": not job.stop_ids,
            "top_k": sampling.top_k or -1,
            "repetition_penalty": sampling.repetition_penalty,
        }
        if sampling.repetition_penalty > 2:
            raise self.refusal("a `repetition_penalty` above 2", param="repetition_penalty")
        if sampling.logit_bias:
            params["logit_bias"] = sampling.logit_bias
        if settings.enable_deterministic_inference:  # it would give all unseeded requests one seed
            params["sampling_seed"] = sampling.seed % 2**31
        elif sampling.seeded and sampling.temperature:
            raise self.refusal("`seed`", "start it with --enable-deterministic-inference", "seed")
        if job.constraint:
            # Its reasoning parser would hold back a grammar, which here covers the reasoning too.
            if settings.grammar_backend != "llguidance" or settings.reasoning_parser:
                way_out = "start it with --grammar-backend llguidance and no --reasoning-parser"
                raise self.refusal(GRAMMARS, way_out)
            params["ebnf"] = job.constraint.grammar
        body = {"input_ids": job.prompt, "stream": True, "sampling_params": params}
        if job.cache_salt:
            body["cache_salt"] = job.cache_salt
        if job.top_logprobs is not None:
            body |= {"return_logprob": True, "top_logprobs_num": job.top_logprobs}
        return body

    def reader(self, job: Job) -> Reader:
        seen = 0

        def read(data: bytes, output: Output) -> None:
            nonlocal seen
            chunk = _decode(data)
            meta, finish = chunk.meta_info, chunk.meta_info.finish_reason
            if chunk.error is not None:
                raise reported(chunk.error)
            # The new ids are the last ones, whether a chunk has all so far or only those.
            if (new := meta.completion_tokens - seen) > len(chunk.output_ids):
                raise failure("skipped tokens")
            if new > 0:
                seen += new
                output.token_ids += chunk.output_ids[-new:]
                tops = meta.output_top_logprobs[-new:] or [None] * new
                for own, top in zip(meta.output_token_logprobs[-new:], tops, strict=False):
                    rivals = likeliest(((rival.id, rival.logprob) for rival in top or ()), job)
                    output.logprobs.append([(own.id, own.logprob), *rivals])
            output.cached_tokens = meta.cached_tokens
            if finish and finish.type not in ("stop", "length"):
                raise reported(finish.message or finish.type, finish.status_code)
            if finish:
                output.finish = "stop" if finish.type == "stop" else "length"

        return read
