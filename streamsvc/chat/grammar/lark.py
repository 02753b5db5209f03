"""Builds a grammar in llguidance's Lark.

A `Marker` matches its real id alone, and text matches ordinary tokens alone, whatever it spells.

The lexer is greedy and never backs up, so text of free length is one `terminal` with the text that
ends it. A token that a rule names by id is never also read as text: don't offer both in one place.
"""

import json
import re
from collections.abc import Callable, Iterable
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

from llguidance import LLMatcher

from streamsvc.chat.grammar.schema_edits import rebased
from streamsvc.chat.markers import Marker
from streamsvc.chat.vocabulary import Vocabulary
from streamsvc.protocol.request import Json

# Whitespace is bounded, or a model that is at a loss could write it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_ERROR = re.compile(r"(?:at \S+ )?(?:failed to compile JSON schema: )?(.*?)(?:\n +\d+ \||\Z)", re.DOTALL)
_problems: dict[bytes, str] = {}


class Unenforceable(Exception):
    """A schema or a name can't be turned into a grammar. The message says why."""


class Rule(str):
    """A piece of Lark, where a plain `str` is literal text."""


Part = Rule | Marker | str
NOTHING = Rule('""')


class Tool(NamedTuple):
    name: str
    parameters: Json
    strict: bool  # otherwise, keywords that can't be enforced are passed over

    @property
    def bare_name(self) -> str:
        """For a syntax that doesn't quote names."""
        if found := re.search(r"[\s{>]", self.name):
            raise Unenforceable(f"this model's calls can't have {found[0]!r} in a name")
        return self.name


class LarkBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._control = vocabulary.control
        self._lines: list[str] = []
        self._named: dict[str, Rule] = {}

    def has(self, marker: Marker) -> bool:
        return marker.spelling in self._control

    def all(self, *parts: Part) -> Rule:
        return Rule(f"({' '.join(map(self._lark, parts)) or NOTHING})")

    def any(self, parts: Iterable[Part]) -> Rule:
        if not (options := list(map(self._lark, parts))):
            raise Unenforceable("it allows no value that this model's syntax can express")
        return Rule(f"({' | '.join(options)})")

    def maybe(self, *parts: Part) -> Rule:
        return Rule(f"({self.all(*parts)}?)")

    def repeat(self, *parts: Part, least: int = 0, most: int | None = None) -> Rule:
        return NOTHING if most == 0 else Rule(f"({self.all(*parts)}{{{least},{most or ''}}})")

    def terminal(self, *parts: Rule | str) -> Rule:
        return self._define("T", lambda: self.all(*parts))

    def until(self, text: Rule, ending: str) -> Rule:
        """Like a terminal of the two, but it stops at the first `ending` that it can."""
        name, terminal = Rule(f"r{len(self._lines)}_lazy"), self.terminal(text)
        self._lines.append(f"{name}[suffix={self._lark(ending)}]: {terminal}")
        return name

    def define(self, rule: Rule) -> Rule:
        """A short name for a rule that is used more than once."""
        return self._define("r", lambda: rule)

    def named(self, key: str, build: Callable[[], Rule]) -> Rule:
        """A rule that is written once for each key, and may refer to itself."""
        return self._named.get(key) or self._define("r", build, key)

    def json(self, schema: Json, root: Json, *, strict: bool, indented: bool = False) -> Rule:
        """`schema`'s references are relative to `root`."""
        options = (_INDENTED if indented else _ONE_LINE) | {
            "lenient": not strict,
            "coerce_one_of": not strict,
        }
        if schema is not root and (moved := rebased(schema, "#/$defs/root")) != schema:
            schema = moved | {"$defs": {"root": rebased(root, "#/$defs/root")}}
        source = f"%json {json.dumps(schema | {'x-guidance': options})}"
        return self.named(source, lambda: Rule(source))

    def grammar(self, start: Rule) -> str:
        # Forced text is tokenized, which would turn a spelled control token into a real one.
        grammar = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
        if problem := _problem(grammar):
            raise Unenforceable(problem)
        return grammar

    def _define(self, prefix: str, build: Callable[[], Rule], key: str | None = None) -> Rule:
        name, line = Rule(f"{prefix}{len(self._lines)}"), len(self._lines)
        self._lines.append("")
        if key is not None:
            self._named[key] = name
        self._lines[line] = f"{name}: {build()}"
        return name

    def _lark(self, part: Part) -> str:
        if isinstance(part, Marker):
            return f"<[{self._control[part.spelling]}]>"
        return (
            part
            if isinstance(part, Rule)
            else json.dumps(part, ensure_ascii=False).replace("\x7f", r"\u007f")
        )


def exactly(ids: Iterable[int]) -> Rule:
    return Rule(f"({' '.join(f'<[{id}]>' for id in ids) or NOTHING})")


def tokens_below(count: int, but: Iterable[int]) -> Rule:
    """Any number of them. Ranges of ids are far quicker to match than a regular expression is."""
    gaps = [-1, *sorted(id for id in set(but) if 0 <= id < count), count]
    ranges = (f"{low + 1}-{high - 1}" for low, high in pairwise(gaps) if high > low + 1)
    return Rule(f"(<[{','.join(ranges)}]>*)")


def _problem(grammar: str) -> str:
    """Remembered, since an agent sends the same tools every turn."""
    key = sha256(grammar.encode()).digest()
    if (problem := _problems.get(key)) is None:
        found = _ERROR.match(LLMatcher.validate_grammar(grammar))
        if len(_problems) >= 4096:
            _problems.clear()
        problem = _problems[key] = " ".join(found[1].split())[:300] if found else ""
    return "the branches of a `oneOf` may overlap: use `anyOf`" if "coerce_one_of" in problem else problem
