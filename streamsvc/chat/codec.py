"""One model's prompt encoder and output parser, put together from its tokenizer and template."""

from collections.abc import Iterable
from typing import Any

from streamsvc.chat import detection
from streamsvc.chat.encoder import Encoder
from streamsvc.chat.lexicon import Lexicon
from streamsvc.chat.parser import Parser, Prompt
from streamsvc.chat.repairs import Repairs
from streamsvc.chat.standins import StandIns
from streamsvc.chat.template import Template
from streamsvc.chat.vocabulary import Vocabulary
from streamsvc.protocol.errors import LoadError
from streamsvc.protocol.request import Json, Request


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
        def reference(
            source: str, messages: list[Json], tools: list[Json], variables: Json, open_turn: bool
        ) -> Any:
            given = {"chat_template": source, "add_generation_prompt": open_turn, "return_dict": False}
            return tokenizer.apply_chat_template(messages, tools or None, **given, **variables)

        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError(
                "the model's tokenizer is not one of the tokenizers library's (no tokenizer.json)"
            )
        self.vocabulary = vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        stand_ins = StandIns(tokenizer.backend_tokenizer, vocabulary.control)
        special = {
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        }
        names = ["default", "tool_use"] if "tool_use" in sources else ["default"]
        templates = [Template(sources[name], stand_ins, special) for name in names]
        for template in templates:
            detection.check_against_reference(template, vocabulary, reference)
        repairs = [Repairs(template) for template in templates]

        if format:
            self.format = detection.named_format(format, vocabulary)
            reads_calls = self.format.call is not None
        else:
            self.format, reads_calls = detection.detect_format(templates[-1], repairs[-1], vocabulary)
        turn_ends = detection.end_of_turn(templates[0], Lexicon(vocabulary, self.format))
        self._lexicon = Lexicon(vocabulary, self.format, {*stop_ids, *turn_ends})
        self.stop_ids = self._lexicon.stop_ids
        self._encoders = [
            Encoder(*pair, self._lexicon, reads_calls=reads_calls, reasoning_in_content=reasoning_in_content)
            for pair in zip(templates, repairs, strict=True)
        ]

    def encode(self, request: Request) -> Prompt:
        return self._encoders[-1 if request.tools else 0].encode(request)

    def parser(self, prompt: Prompt, id: str = "", model: str = "") -> Parser:
        return Parser(self._lexicon, prompt, id, model)
