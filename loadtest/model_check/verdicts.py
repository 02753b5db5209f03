"""How a check ends. One that passes returns what it saw, and any other raises a `Finding`."""

from enum import Enum
from typing import NamedTuple

_QUOTED_CHARACTERS = 80


class Verdict(Enum):
    PASSED = "pass"
    OURS = "OURS"
    MODEL = "model"
    UNCLEAR = "unclear"
    SKIPPED = "skipped"


class Result(NamedTuple):
    check: str
    verdict: Verdict
    evidence: str
    seconds: float


class Finding(Exception):
    verdict: Verdict


class OurFault(Finding):
    """The server broke a promise that holds whatever the model writes."""

    verdict = Verdict.OURS


class ModelMistake(Finding):
    """The server passed on what the model generated, and that is not what was asked for."""

    verdict = Verdict.MODEL


class Unclear(Finding):
    """The reply is wrong, and there are no generated ids to show whose fault that is."""

    verdict = Verdict.UNCLEAR


class NotApplicable(Finding):
    """This model, or this engine, lacks what the check is about."""

    verdict = Verdict.SKIPPED


def quoted(text: str) -> str:
    """The start of a model's text, to show as evidence."""
    if len(text) > _QUOTED_CHARACTERS:
        return repr(text[:_QUOTED_CHARACTERS] + "…")
    return repr(text)
