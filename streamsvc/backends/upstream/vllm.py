"""vLLM, through `/v1/completions`, which takes and returns ids and is always on."""

from typing import Any

import msgspec
from msgspec import Struct

from streamsvc.backends.interface import Finish, Job, Output, Scored
from streamsvc.backends.upstream.dialect import Dialect, Reader, common_sampling, likeliest
from streamsvc.backends.upstream.link import failure, reported
from streamsvc.protocol.request import Json


class _Logprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]  # by "token_id:N"


class _Choice(Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Spelling(Struct):
    prompt: str


_decode = msgspec.json.Decoder(_Chunk).decode
_FINISHES: dict[str, Finish] = {"stop": "stop", "length": "length", "repetition": "length"}


class Vllm(Dialect):
    name, generate_path = "vLLM", "/v1/completions"

    async def learn(self) -> int | None:
        return self.card.max_model_len

    async def spell(self, ids: list[int]) -> str:
        return (
            await self.link.fetch("/detokenize", _Spelling, {"model": self.card.id, "tokens": ids})
        ).prompt

    def body(self, job: Job) -> Json:
        sampling = job.sampling
        body = common_sampling(sampling) | {
            "model": self.card.id,
            "prompt": job.prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "max_tokens": job.max_tokens,
            "stop_token_ids": sorted(job.stop_ids),
            "ignore_eos": not job.stop_ids,
            "top_k": sampling.top_k,
            "repetition_penalty": sampling.repetition_penalty,
        }
        if sampling.logit_bias:
            body["logit_bias"] = sampling.logit_bias
        if sampling.seeded:  # any seed takes its batch off vLLM's fastest sampler
            body["seed"] = sampling.seed
        if job.cache_salt:
            body["cache_salt"] = job.cache_salt
        if job.constraint:
            body["structured_outputs"] = {"grammar": job.constraint.grammar}
        if job.top_logprobs is not None:
            body |= {"logprobs": job.top_logprobs, "return_tokens_as_token_ids": True}
        return body

    def reader(self, job: Job) -> Reader:
        def read(data: bytes, output: Output) -> None:
            chunk = _decode(data)
            if chunk.error is not None:
                raise reported(chunk.error)
            for choice in chunk.choices:
                if choice.token_ids is None:
                    raise failure("sent no token ids: this vLLM doesn't know `return_token_ids`")
                if choice.logprobs:
                    output.logprobs += _scored(choice.token_ids, choice.logprobs, job)
                output.token_ids += choice.token_ids
                if reason := choice.finish_reason:
                    if reason not in _FINISHES:
                        raise failure(f"ended the request ({reason[:40]})")
                    output.finish = _FINISHES[reason]
            if chunk.usage and chunk.usage.prompt_tokens_details:
                output.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0

        return read


def _scored(ids: list[int], logprobs: _Logprobs, job: Job) -> list[Scored]:
    def rivals(top: dict[str, float] | None) -> Scored:
        return likeliest(((int(name.removeprefix("token_id:")), p) for name, p in (top or {}).items()), job)

    rows = zip(ids, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    return [[(id, logprob), *rivals(top)] for id, logprob, top in rows]
