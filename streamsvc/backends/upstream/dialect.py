"""What differs from one upstream engine to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar

from msgspec import Struct

from streamsvc.backends.interface import Job, Output, Sampling
from streamsvc.backends.upstream.link import Link
from streamsvc.protocol.constraint import TokenTable
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

# Adds the data of one event to an output. With `finish` set, the job is over.
Reader = Callable[[bytes, Output], None]


class Card(Struct):
    """An entry of `/v1/models`."""

    id: str
    owned_by: str = ""
    max_model_len: int | None = None


class Dialect(ABC):
    name: ClassVar[str]
    generate_path: ClassVar[str]
    health_path: ClassVar[str] = "/health"
    ends_with_done: ClassVar[bool] = True  # usage may follow the last token, up to a `[DONE]`

    def __init__(self, link: Link, card: Card, table: TokenTable) -> None:
        self.link, self.card, self.table = link, card, table

    @abstractmethod
    async def learn(self) -> int | None:
        """Read the engine's settings, and return its window."""

    @abstractmethod
    async def spell(self, ids: list[int]) -> str:
        """By the engine's own vocabulary, control tokens included."""

    @abstractmethod
    def body(self, job: Job) -> Json:
        """Raises `RequestError` for a job that the engine would not run as it is asked to."""

    @abstractmethod
    def reader(self, job: Job) -> Reader: ...

    def refusal(self, what: str, way_out: str = "", param: str | None = None) -> RequestError:
        problem = f"{what} is not supported with {self.name} as the engine{way_out and '; '}{way_out}"
        return RequestError(problem, code="unsupported_parameter", param=param)


GRAMMARS = "enforcing `tool_choice`, `strict` tools, `parallel_tool_calls` or `response_format`"


def common_sampling(sampling: Sampling) -> Json:
    """Every value is sent, since each engine has defaults of its own."""
    return {
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, 1e-6),  # 0, which keeps one token, is refused by some
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }


def likeliest(scored: Iterable[tuple[int, float]], job: Job) -> list[tuple[int, float]]:
    return sorted(scored, key=lambda entry: -entry[1])[: job.top_logprobs]
