"""What a fault run returns: the figures to print, and the checks that failed."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    figures: dict[str, object] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def check(self, passed: bool, problem: str) -> None:
        if not passed:
            self.problems.append(problem)
