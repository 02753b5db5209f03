from dataclasses import dataclass, field


@dataclass
class Findings:
    figures: dict[str, object] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def check(self, holds: object, problem: str) -> None:
        if not holds:
            self.problems.append(problem)
