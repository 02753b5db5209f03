"""llama.cpp's server, through `/completion`.

It sends no event for a token that ends inside a character. The next event has the text of both, but
only its own id, so the lost ones are made up from that text.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from streamsvc.backends.interface import Job, Output
from streamsvc.backends.upstream.dialect import GRAMMARS, Dialect, Reader, common_sampling
from streamsvc.backends.upstream.link import failure, reported
from streamsvc.backends.upstream.llamacpp_schemas import passed_over
from streamsvc.protocol.request import Json


class _Slot(Struct):
    n_ctx: int


class _Props(Struct):
    default_generation_settings: _Slot


class _Progress(Struct):
    cache: int = 0


class _Chunk(Struct):
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    stop: bool = False
    stop_type: str = ""
    prompt_progress: _Progress | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class LlamaCpp(Dialect):
    name, generate_path, ends_with_done = "llama.cpp", "/completion", False

    async def learn(self) -> int | None:
        return (await self.link.fetch("/props", _Props)).default_generation_settings.n_ctx

    async def spell(self, ids: list[int]) -> str:
        return (await self.link.fetch("/detokenize", _Chunk, {"tokens": ids})).content

    def body(self, job: Job) -> Json:
        sampling = job.sampling
        if job.top_logprobs is not None:  # those of lost tokens are lost too
            raise self.refusal("`logprobs`", param="logprobs")
        if job.cache_salt:
            raise self.refusal("`cache_salt`", param="cache_salt")
        body = common_sampling(sampling) | {
            "prompt": job.prompt,
            "stream": True,
            "return_tokens": True,
            "return_progress": True,  # it has the cached count, which otherwise comes after the stop id
            "response_fields": ["stop", "stop_type", "tokens_predicted"],
            "cache_prompt": True,
            "n_predict": job.max_tokens,
            "ignore_eos": not job.stop_ids,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "top_k": sampling.top_k,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": len(job.prompt) + job.max_tokens,
            "logit_bias": list(sampling.logit_bias.items()),
            "seed": sampling.seed % (2**32 - 1),  # all ones would mean any
        }
        if not sampling.temperature:  # the quickest way to the likeliest token
            body |= {"samplers": ["penalties", "top_k"], "top_k": 1}
        if job.constraint:
            # Never our grammar: some builds that lack llguidance exit when they see one.
            if job.constraint.schema is None:
                raise self.refusal(GRAMMARS, "it can do `response_format` alone, without tools or thinking")
            schema = msgspec.json.decode(job.constraint.schema)
            if keyword := next(passed_over(schema), None):
                raise self.refusal(f"this use of `{keyword[:40]}` in a schema", param="response_format")
            body["json_schema"] = schema
        return body

    def reader(self, job: Job) -> Reader:
        seen = 0

        def read(data: bytes, output: Output) -> None:
            nonlocal seen
            chunk = _decode(data)
            if chunk.error is not None:
                raise reported(chunk.error)
            if chunk.prompt_progress:  # its other fields are stale
                output.cached_tokens = chunk.prompt_progress.cache
                return
            seen += len(chunk.tokens)
            lost = chunk.tokens_predicted > seen
            output.token_ids += self._with_lost(chunk) if lost else chunk.tokens
            if lost or output.generated is not None:
                output.generated = seen = chunk.tokens_predicted
            if chunk.stop and chunk.stop_type not in ("eos", "limit"):
                raise failure(f"ended the request ({chunk.stop_type[:40]})")
            if chunk.stop or not job.stop_ids.isdisjoint(chunk.tokens):  # it takes no stop ids: we hang up
                output.finish = "length" if chunk.stop_type == "limit" else "stop"

        return read

    def _with_lost(self, chunk: _Chunk) -> list[int]:
        text, pieces = chunk.content.encode(), self.table.pieces
        last = b"".join(pieces[id] for id in chunk.tokens if id < len(pieces))
        if text.endswith(last) or chunk.tokens[0] in self.table.control_ids:
            return [*self._ids_of(text.removesuffix(last)), *chunk.tokens]
        return list(self._ids_of(text))  # it has replaced bytes that were no character

    def _ids_of(self, text: bytes) -> Iterator[int]:
        """Ordinary tokens alone, whatever the text spells."""
        while text:
            starts = (text[:end] for end in range(min(len(text), 32), 0, -1))
            if not (piece := next(filter(self._ordinary.__contains__, starts), None)):
                raise failure("sent text that this vocabulary can't spell")
            yield self._ordinary[piece]
            text = text.removeprefix(piece)

    @cached_property
    def _ordinary(self) -> dict[bytes, int]:
        control = {*self.table.control_ids, *self.table.stop_ids}
        return {piece: id for id, piece in enumerate(self.table.pieces) if id not in control}
