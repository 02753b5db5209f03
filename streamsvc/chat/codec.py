"""One model's prompt encoder and output parser, put together from its tokenizer and template."""

from collections.abc import Iterable
from typing import Any

from streamsvc.chat import detection
from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.grammar.compiler import GrammarCompiler
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.parsing.parser import Parser
from streamsvc.chat.prompt.encoder import Encoder
from streamsvc.chat.prompt.probing import probe
from streamsvc.chat.template.rendering import Template
from streamsvc.chat.template.stand_ins import StandIns
from streamsvc.chat.vocabulary import Vocabulary
from streamsvc.protocol.constraint import Constraint, TokenTable
from streamsvc.protocol.request import Request
from streamsvc.protocol.stored_turn import StoredTurn


class Codec:
    """`tokenizer` is one of transformers'. `sources` has the templates `default` and maybe `tool_use`."""

    def __init__(
        self,
        tokenizer: Any,
        sources: dict[str, str],
        stop_ids: Iterable[int],
        *,
        format: str | None = None,
        reasoning_in_content: bool = False,
    ) -> None:
        self.vocabulary = vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        named = detection.named_format(format, vocabulary) if format else None
        stand_ins = StandIns(tokenizer.backend_tokenizer, vocabulary.control)

        def checked(source: str) -> Template:
            template = Template(source, stand_ins, tokenizer.special_tokens_map)
            detection.check_against_reference(template, vocabulary, tokenizer)
            return template

        chat = checked(sources["default"])
        tool_use = checked(sources["tool_use"]) if "tool_use" in sources else chat
        repairs = probe(tool_use, with_tools=True)
        if named:
            self.format, reads_calls = named, named.call is not None
        else:
            self.format, reads_calls = detection.detect_format(tool_use, repairs, vocabulary)

        self._marker_table = marker_table = MarkerTable(
            vocabulary, self.format, {*stop_ids, *detection.end_of_turn(chat, self.format)}
        )
        self.stop_ids, self._grammar_compiler = (
            marker_table.stop_ids,
            GrammarCompiler(marker_table, self.format.grammar),
        )
        options = {"reads_calls": reads_calls, "reasoning_in_content": reasoning_in_content}
        self._chat = Encoder(chat, probe(chat, with_tools=False), marker_table, self.format, **options)
        self._tool_use = Encoder(tool_use, repairs, marker_table, self.format, **options)

    def encode(self, request: Request, most: int | None = None, past: StoredTurn | None = None) -> Prompt:
        return (self._tool_use if request.tools else self._chat).encode(request, most, past)

    def constraint(self, prompt: Prompt) -> Constraint | None:
        return self._grammar_compiler.constraint(prompt)

    def token_table(self) -> TokenTable:
        return TokenTable(self.vocabulary.bytes, sorted(self.vocabulary.control_ids), sorted(self.stop_ids))

    def parser(self, prompt: Prompt, id: str = "", model: str = "") -> Parser:
        return Parser(self._marker_table, prompt, id, model)
