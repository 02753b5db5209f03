"""Turns a request's requirements into a turn's grammar: free reasoning, then calls or an answer."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import msgspec

from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.grammar.lark import NOTHING, LarkBuilder, Rule, Tool, Unenforceable, exactly, tokens_below
from streamsvc.chat.grammar.requirements import ANY_OBJECT, Requirements, free, requirements_of
from streamsvc.chat.grammar.schema_edits import loosened
from streamsvc.chat.grammar.syntax import GrammarSyntax, Phrase
from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.parsing.parser import Parser
from streamsvc.protocol.constraint import Constraint, Cutoff
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

_GAP = Rule(r"(/\n{1,2}/?)")
_NOT_A_CALL = Rule(r"(/\s*[^\s{](?s:.*)/?)")  # where JSON alone makes one


class _Block(NamedTuple):
    """The ids around reasoning."""

    opening: list[int]
    counted: int  # how many of the opening's are reasoning tokens
    before_closing: list[int]
    closing: list[int]
    after_closing: list[int]


class GrammarCompiler:
    def __init__(self, marker_table: MarkerTable, syntax: GrammarSyntax) -> None:
        self._marker_table, self._vocabulary = marker_table, marker_table.vocabulary
        self._format, self._syntax = marker_table.format, syntax

    def constraint(self, prompt: Prompt) -> Constraint | None:
        requirements, budget = requirements_of(prompt.request), prompt.request.thinking_budget
        if requirements is None and budget is None:
            return None
        thinking = Parser(self._marker_table, prompt).thinking
        continued = prompt.request.continue_final_message if self._syntax.messages else prompt.prefilled
        answering = continued and not thinking
        block = self._block if thinking or (not answering and self._may_think(prompt)) else None
        if requirements is None and block is None:
            return None
        if answering and requirements and (requirements.must_call or requirements.answer is not None):
            problem = "an answer that is continued can't be held to `tool_choice` or `response_format`"
            raise RequestError(problem, param="continue_final_message")

        rules, reasoning = LarkBuilder(self._vocabulary), NOTHING
        if block:
            reasoning = rules.all(self._text, exactly(block.closing))
            reasoning = reasoning if thinking else rules.maybe(exactly(block.opening), reasoning)
        try:
            if block and requirements is None and not self._syntax.messages:  # anything but more reasoning
                rest = tokens_below(
                    len(self._vocabulary.bytes), [block.opening[0], *self._marker_table.stop_ids]
                )
            else:
                rest = self._reply(rules, requirements or free(prompt.request), answering)
            grammar = rules.grammar(rules.all(reasoning, rest))
        except Unenforceable as error:
            raise _refusal("the request's schemas", error, "tools") from None
        cutoff = _cutoff(block, budget, thinking) if block and budget is not None else None
        if (
            requirements is None
            or requirements.answer is None
            or block
            or requirements.tools
            or self._syntax.messages
        ):
            return Constraint(grammar, cutoff)
        return Constraint(grammar, cutoff, msgspec.json.encode(requirements.answer))

    def _may_think(self, prompt: Prompt) -> bool:
        opening = self._marker_table.opening(prompt.ids)
        if opening and self._marker_table.markers[opening[0]].role is Role.THINK_END:
            return False
        return prompt.request.thinking is not False or prompt.request.thinking_budget is not None

    def _reply(self, rules: LarkBuilder, requirements: Requirements, answering: bool) -> Rule:
        syntax = self._syntax
        before, after = (rules.all(*phrase) for phrase in syntax.around_calls)
        opening = rules.all(*syntax.messages[2]) if syntax.messages and not answering else NOTHING
        gap = _GAP if self._format.markers and not (syntax.messages or syntax.call_stands_alone) else NOTHING
        most = None if requirements.parallel and not syntax.call_stands_alone else 1

        options, call = [], None
        if requirements.tools and not (answering and syntax.call_stands_alone):
            call = rules.define(
                rules.any(self._call(rules, self._enforceable(tool)) for tool in requirements.tools)
            )
            more = rules.repeat(gap, call) if most is None else NOTHING
            options.append(rules.all(gap, before, call, more, after))
        if requirements.must_call:
            return rules.any(options)
        if requirements.answer is not None:
            padding = rules.maybe(" ") if self._vocabulary.pads_text else NOTHING
            # Where a call is bare JSON too, the lexer can follow both only if their whitespace is alike.
            indented = not (call and self._format.unmarked_calls)
            answer = self._answer(
                rules, requirements.answer, strict=requirements.strict_answer, indented=indented
            )
            return rules.any([*options, rules.all(gap, opening, padding, answer)])
        if call and not syntax.call_stands_alone:
            calls = rules.repeat(call, self._text, least=1, most=most)
            return rules.all(self._text, rules.maybe(before, calls, after))
        text = _NOT_A_CALL if self._format.unmarked_calls and not answering else self._text
        return rules.any([*options, rules.all(opening, text)])

    def _call(self, rules: LarkBuilder, tool: Tool) -> Rule:
        if self._syntax.call is None:
            raise Unenforceable(f"the format {self._format.name} has no grammar for calls")
        return self._syntax.call(rules, tool)

    def _enforceable(self, tool: Tool) -> Tool:
        def check(rules: LarkBuilder, schema: Json) -> None:
            rules.grammar(rules.json(schema, schema, strict=tool.strict))
            rules.grammar(self._call(rules, tool._replace(parameters=schema)))

        schemas = [tool.parameters] if tool.strict else chain(loosened(tool.parameters), [ANY_OBJECT])
        return tool._replace(
            parameters=self._first_of(schemas, check, f"the tool {tool.name[:100]!r}", "tools")
        )

    def _answer(self, rules: LarkBuilder, schema: Json, *, strict: bool, indented: bool) -> Rule:
        def check(rules: LarkBuilder, schema: Json) -> None:
            rules.grammar(rules.json(schema, schema, strict=strict))

        schema = self._first_of(
            [schema] if strict else loosened(schema), check, "`response_format`", "response_format"
        )
        return rules.json(schema, schema, strict=strict, indented=indented)

    def _first_of(
        self, schemas: Iterable[Json], check: Callable[[LarkBuilder, Json], None], what: str, param: str
    ) -> Json:
        """Each part of a grammar is compiled alone first, so that an error can name it."""
        for schema in schemas:
            try:
                check(LarkBuilder(self._vocabulary), schema)
                return schema
            except (Unenforceable, RecursionError) as error:
                refusal = _refusal(what, error, param)
        raise refusal

    @cached_property
    def _text(self) -> Rule:
        pieces = self._vocabulary.bytes
        unused = (id for id, piece in enumerate(pieces) if not piece)
        return tokens_below(
            len(pieces), [*self._vocabulary.control_ids, *self._marker_table.stop_ids, *unused]
        )

    @cached_property
    def _block(self) -> _Block | None:
        format = self._format
        if self._syntax.messages:
            opening, closing, _ = self._syntax.messages
            return _Block(self._ids(opening), 0, [], self._ids(closing), [])
        opener, closer = format.marker(Role.THINK), format.marker(Role.THINK_END)
        if not opener or not closer or not {opener, closer} <= set(self._marker_table.markers.values()):
            return None
        first, before, after = format.reasoning_padding
        label = self._ids((first,)) if format.reasoning_label else []
        closings = (self._ids((part,)) for part in (before, closer, after))
        return _Block(self._ids((opener,)) + label, len(label), *closings)

    def _ids(self, phrase: Phrase) -> list[int]:
        """A format's fixed words, in the longest tokens that spell them."""
        ids, texts = [], self._vocabulary.texts
        for part in phrase:
            if isinstance(part, Marker):
                ids.append(self._vocabulary.control[part.spelling])
                continue
            while part:
                piece = next(part[:end] for end in range(len(part), 0, -1) if part[:end] in texts)
                ids.append(texts.index(piece))
                part = part.removeprefix(piece)
        return ids


def _cutoff(block: _Block, budget: int, thinking: bool) -> Cutoff:
    opening, room = ([], budget) if thinking else (block.opening, max(budget - block.counted, 0))
    before = block.before_closing if room >= len(block.before_closing) else []
    length = min(len(opening) + room - len(before), 2**31)
    return Cutoff(opening, block.closing[0], length, before + block.closing + block.after_closing)


def _refusal(what: str, error: Exception, param: str) -> RequestError:
    reason = "it refers to itself with no end" if isinstance(error, RecursionError) else str(error)
    way_out = (
        "; with `strict` false, that is passed over"
        if "Unimplemented" in reason or "format" in reason
        else ""
    )
    return RequestError(
        f"{what} can't be enforced: {reason}{way_out}", code="unsupported_schema", param=param
    )
