"""The dialect of vLLM, through `/v1/completions`, which takes and returns ids and needs no flag to enable."""

from typing import Any

import msgspec
from msgspec import Struct

from streamsvc.backends.interface import Finish, Job, Output, PositionLogprobs
from streamsvc.backends.upstream.dialect import Dialect, EventParser, common_sampling, likeliest
from streamsvc.backends.upstream.errors import translate_error, upstream_failed
from streamsvc.protocol.request import Json

_FINISH_REASONS: dict[str, Finish] = {"stop": "stop", "length": "length", "repetition": "length"}


class _VllmLogprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]  # the keys are "token_id:N"


class _VllmChoice(Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _VllmLogprobs | None = None


class _VllmPromptDetails(Struct):
    cached_tokens: int | None = None


class _VllmUsage(Struct):
    prompt_tokens_details: _VllmPromptDetails | None = None


class _VllmChunk(Struct):
    choices: list[_VllmChoice] = []
    usage: _VllmUsage | None = None
    error: Any = None


class _VllmDetokenized(Struct):
    prompt: str


_decode_chunk = msgspec.json.Decoder(_VllmChunk).decode


class VllmDialect(Dialect):
    name = "vLLM"
    generate_path = "/v1/completions"

    async def load_settings(self) -> int | None:
        return self.card.max_model_len

    async def detokenize(self, ids: list[int]) -> str:
        body = {"model": self.card.id, "tokens": ids}
        response = await self.client.fetch("/detokenize", _VllmDetokenized, body)
        return response.prompt

    def request_body(self, job: Job) -> Json:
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
        if sampling.seeded:  # only if asked for: one seed takes a whole batch off vLLM's fastest sampler
            body["seed"] = sampling.seed
        if job.cache_salt:
            body["cache_salt"] = job.cache_salt
        if job.constraint:
            body["structured_outputs"] = {"grammar": job.constraint.grammar}
        if job.top_logprobs is not None:
            body |= {"logprobs": job.top_logprobs, "return_tokens_as_token_ids": True}
        return body

    def event_parser(self, job: Job) -> EventParser:
        def parse_event(data: bytes, output: Output) -> None:
            chunk = _decode_chunk(data)
            if chunk.error is not None:
                raise translate_error(chunk.error)
            for choice in chunk.choices:
                _add_choice(choice, output, job)
            if chunk.usage and chunk.usage.prompt_tokens_details:
                output.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0

        return parse_event


def _add_choice(choice: _VllmChoice, output: Output, job: Job) -> None:
    if choice.token_ids is None:
        raise upstream_failed("sent no token ids: this vLLM doesn't know `return_token_ids`")
    if choice.logprobs:
        output.logprobs += _parse_logprobs(choice.token_ids, choice.logprobs, job)
    output.token_ids += choice.token_ids
    if reason := choice.finish_reason:
        if reason not in _FINISH_REASONS:
            raise upstream_failed(f"ended the request ({reason[:40]})")
        output.finish = _FINISH_REASONS[reason]


def _parse_logprobs(ids: list[int], logprobs: _VllmLogprobs, job: Job) -> list[PositionLogprobs]:
    positions = []
    for id, logprob, top in zip(ids, logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        candidates = [(int(key.removeprefix("token_id:")), value) for key, value in (top or {}).items()]
        positions.append([(id, logprob), *likeliest(candidates, job)])
    return positions
