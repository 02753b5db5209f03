"""The results as plain text."""

import textwrap
from collections import Counter

from loadtest.model_check.verdicts import Result, Verdict

_NARROWEST_EVIDENCE = 30
_SUMMARY_LABELS = {
    Verdict.PASSED: "passed",
    Verdict.OURS: "our faults",
    Verdict.MODEL: "the model's mistakes",
    Verdict.UNCLEAR: "unclear",
    Verdict.SKIPPED: "skipped",
}


def table(results: list[Result], width: int) -> str:
    name_width = max(len(result.check) for result in results)

    def columns(check: str, verdict: str, seconds: str) -> str:
        return f"{check:<{name_width}}  {verdict:<7}  {seconds:>7}  "

    heading = columns("Check", "Verdict", "Seconds")
    evidence_width = max(width - len(heading), _NARROWEST_EVIDENCE)
    rows = [heading + "Evidence"]
    for result in results:
        lines = textwrap.wrap(_printable(result.evidence), evidence_width)
        evidence = ("\n" + " " * len(heading)).join(lines)
        rows.append(columns(result.check, result.verdict.value, f"{result.seconds:.0f}") + evidence)
    return "\n".join(rows)


def summary(results: list[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    counted = ", ".join(f"{label}: {counts[verdict]}" for verdict, label in _SUMMARY_LABELS.items())
    return counted.capitalize()


def _printable(text: str) -> str:
    """Evidence holds a model's words, which must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
