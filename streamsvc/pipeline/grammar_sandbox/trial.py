"""Compiles one grammar, and follows it for a while as a model might. It runs in a forked process."""

import random
import time
import traceback

from msgspec import Struct
from msgspec.structs import replace

from streamsvc.backends.matcher import GrammarError, GrammarMatcher, grammar_tokenizer
from streamsvc.chat.grammar.compiler import GrammarCompiler
from streamsvc.chat.grammar.requirements import GrammarSpec
from streamsvc.protocol.constraint import Constraint, TokenTable
from streamsvc.protocol.errors import RequestError

_WALK_TOKENS = 256
_CLOSING_BYTES = b'"}],\n'
_COSTLY_SECONDS = 0.5  # of CPU time, for llguidance to compile a grammar and follow it through the walk


class Passed(Struct, tag=True):
    constraint: Constraint


class Refused(Struct, tag=True):
    """The fields of a `RequestError`."""

    message: str
    code: str
    param: str | None


class OutOfTime(Struct, tag=True):
    cpu_seconds: float  # the time that was not enough


class Bug(Struct, tag=True):
    traceback: str


Outcome = Passed | Refused | OutOfTime | Bug


def refusal(spec: GrammarSpec, reason: str) -> Refused:
    """For a fault that can't be traced to one schema."""
    return Refused(f"the request's schemas can't be enforced: {reason}", "unsupported_schema", spec.param)


class GrammarTrial:
    def __init__(self, compiler: GrammarCompiler, table: TokenTable) -> None:
        self._compiler = compiler
        self._tokenizer = grammar_tokenizer(table, len(table.pieces))
        stop_ids = set(table.stop_ids)
        self._byte_ids = [id for id, piece in enumerate(table.pieces) if len(piece) == 1]
        self._closing_ids = [id for id in self._byte_ids if table.pieces[id] in _CLOSING_BYTES]
        self._marker_ids = [id for id in table.control_ids if id < len(table.pieces) and id not in stop_ids]

    def run(self, spec: GrammarSpec) -> Outcome:
        try:
            constraint = self._compiler.compile(spec)
            started = time.thread_time()
            self._walk(constraint)
            return Passed(replace(constraint, is_costly=time.thread_time() - started > _COSTLY_SECONDS))
        except RequestError as error:
            return Refused(error.message, error.code, error.param)
        except GrammarError as error:
            return refusal(spec, str(error))
        except MemoryError:
            return refusal(spec, "compiling them takes too much memory")
        except Exception:
            return Bug(traceback.format_exc())

    def _walk(self, constraint: Constraint) -> None:
        """Pick allowed tokens at random. Markers and closing characters lead out of free text and strings."""
        matcher = GrammarMatcher(self._tokenizer, constraint)
        rng = random.Random(0)
        for _ in range(_WALK_TOKENS):
            mask = matcher.mask()
            markers = _allowed(self._marker_ids, mask)
            closers = _allowed(self._closing_ids, mask) if rng.random() < 0.5 else []
            candidates = markers or closers or _allowed(self._byte_ids, mask)
            if not candidates:
                return
            matcher.advance(rng.choice(candidates))


def _allowed(ids: list[int], mask: bytes) -> list[int]:
    return [id for id in ids if mask[id // 8] >> id % 8 & 1]
