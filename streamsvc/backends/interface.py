"""What the pipeline asks of an engine. Importing this loads no tensors."""

from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct

from streamsvc.protocol.constraint import Constraint
from streamsvc.protocol.errors import RequestError

Finish = Literal["stop", "length"]
Scored = list[tuple[int, float]]  # ids with their logprobs: the one drawn, then the likeliest in order


class Sampling(Struct, frozen=True):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # fits an int64
    seeded: bool = False  # the request chose the seed


class Job(Struct, frozen=True):
    """The prompt and `max_tokens` together fit the backend's window."""

    prompt: list[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # None asks for no logprobs at all
    cache_salt: str | None = None  # only jobs with the same one share a cached prefix


class Output(Struct, array_like=True):
    token_ids: list[int]  # a stop id is included
    finish: Finish | None = None
    cached_tokens: int = 0
    logprobs: list[Scored] = []  # one for each token, if the job asked
    generated: int | None = None  # the true count so far, once ids were lost and others spell their text


class Stats(Struct, frozen=True, array_like=True):
    cache_use: float = 0.0  # the share of pages that jobs hold
    preemptions: int = 0
    restarts: int = 0


Receiver = Callable[[Output | RequestError], None]


class Backend(Protocol):
    @property
    def max_model_len(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def fault(self) -> RequestError | None:
        """Why no job can run at present."""

    @property
    def stats(self) -> Stats | None: ...

    def check(self, job: Job) -> None:
        """Raises `RequestError` for a job that this engine can't run as it is asked to."""

    def submit(self, job: Job, receive: Receiver) -> Callable[[], None]:
        """Start a job, and return a function that aborts it (at any time, any number of times).

        `receive` is called later, on the event loop, until it is given a `finish` or an error, or
        the job is aborted. It must not block.
        """
