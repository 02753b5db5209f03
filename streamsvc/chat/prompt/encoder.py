"""Request in, prompt ids out: normalise, repair, render, encode."""

import re
from collections.abc import Iterator

from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.formats.interface import Format
from streamsvc.chat.markers import Role
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.prompt import tool_refusal
from streamsvc.chat.prompt.continuation import Splicer
from streamsvc.chat.prompt.normalise import normalise, reasoning_of, with_reasoning
from streamsvc.chat.prompt.past_calls import PastCalls
from streamsvc.chat.prompt.repairs import Repairs
from streamsvc.chat.prompt.shown_tools import RenderWithTools, missing_tool
from streamsvc.chat.template.rendering import Template
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, Request, thinking_switches
from streamsvc.protocol.stored_turn import StoredTurn


class Encoder:
    def __init__(
        self,
        template: Template,
        repairs: Repairs,
        marker_table: MarkerTable,
        format: Format,
        *,
        reads_calls: bool,
        reasoning_in_content: bool,
    ) -> None:
        self._template, self._repairs, self._marker_table = template, repairs, marker_table
        self._stand_ins, self._reads_calls = template.stand_ins, reads_calls
        self._write_calls = format.write_calls if reads_calls else None
        self._format = format
        self._splicer = Splicer(self._stand_ins, marker_table, format, parallel_calls=repairs.parallel_calls)
        markers = [marker_table.format.marker(role) for role in (Role.THINK, Role.THINK_END)]
        self._think = [
            marker.spelling for marker in markers if marker and marker.spelling in self._stand_ins.of
        ]
        self._reasoning_block = None
        if reasoning_in_content and len(self._think) == 2:
            opener, closer = map(re.escape, self._think)
            label = re.escape(marker_table.format.reasoning_label)
            self._reasoning_block = re.compile(rf"\s*{opener}(?:{label})?(.*?){closer}\n*", re.DOTALL)

    def encode(self, request: Request, most: int | None = None, past: StoredTurn | None = None) -> Prompt:
        """A prompt that is far over `most` tokens is refused. One that is a little over is returned.

        It begins with the ids of `past`, if those can stand for the start of `request`.
        """
        if request.tools:
            self._check_tools_work()

        ids: list[int] = []
        render = None
        if past and (sequel := self._sequel(past, request)):
            ids = past.ids[:-1]  # they show the same tools, and were checked in their own turn
            text = sequel
        else:
            render = self._renderer(request)
            text = "".join(render(request.tools))
        if most and (count := self._stand_ins.plainly_over(text, most)):
            problem = f"the prompt has over {count} tokens, and at most {most} fit"
            raise RequestError(problem, code="context_length_exceeded", param="messages")
        if render:
            self._check_tools_shown(request, text, render)
        ids += self._encode(text)

        if not ids:
            raise RequestError("the chat template rendered an empty prompt", code="template_error")
        thinks = self._marker_table.format.header or self._marker_table.ends_in_reasoning(ids)
        if request.reasoning_effort == "none" and thinks and not request.thinking:
            problem = "this model's thinking can't be turned off; use a `thinking_budget` of 0"
            raise RequestError(problem, code="unsupported_parameter", param="reasoning_effort")
        return Prompt(ids, request, self._is_prefilled(request))

    def _renderer(self, request: Request) -> RenderWithTools:
        """Renders the request's whole prompt, with any tools in place of its own."""
        messages = normalise(request.messages, self._reasoning_block)
        if request.continue_final_message:
            return lambda tools: [self._continued(request, messages, tools, request.variables)]
        open_turn = request.add_generation_prompt is not False
        return self._repaired(messages, request.variables, open_turn)

    def _repaired(self, messages: list[Json], variables: Json, open_turn: bool) -> RenderWithTools:
        """Takes a normalised conversation. Every prompt is rendered through here."""
        past_calls = PastCalls(self._write_calls, self._stand_ins)
        repaired = self._repairs.to_messages(messages, past_calls.into_content)

        def render(tools: list[Json]) -> Iterator[str]:
            pieces = self._template.pieces(
                repaired, self._repairs.to_tools(tools), variables, open_turn=open_turn
            )
            return map(past_calls.with_stand_ins, pieces)

        return render

    def _sequel(self, past: StoredTurn, request: Request) -> str | None:
        if request.continue_final_message or request.add_generation_prompt is False:
            return None

        def render(messages: list[Json], variables: Json, open_turn: bool) -> str:
            normalised = normalise(messages, self._reasoning_block)
            return "".join(self._repaired(normalised, variables, open_turn)(request.tools))

        return self._splicer.sequel(past, request, render)

    def _is_prefilled(self, request: Request) -> bool:
        if not request.continue_final_message:
            return False
        (last,) = normalise(request.messages[-1:], self._reasoning_block)
        return bool((last["content"] or reasoning_of(last)).strip())

    def _encode(self, text: str) -> list[int]:
        stand_ins = self._stand_ins
        for token, other in self._format.in_prompts.items():
            text = (
                text.replace(stand_ins.mark(token), stand_ins.mark(other)) if token in stand_ins.of else text
            )
        return stand_ins.encode(text.replace(stand_ins.tag, ""))

    def _check_tools_work(self) -> None:
        if not self._repairs.tools:
            problem = (
                "the chat template ignores `tools`; serve the model with a --chat-template that shows them"
            )
        elif not self._reads_calls:
            problem = (
                "this model's syntax for tool calls is not known, so they would come back as prose;"
                " name one with --format, and teach it with --chat-template if the template doesn't"
            )
        else:
            return
        raise RequestError(problem, code="tools_not_supported", param="tools")

    def _check_tools_shown(self, request: Request, text: str, render: RenderWithTools) -> None:
        if not request.tools or request.tool_choice == "none":
            return
        name = missing_tool(text, request.tools, render, self._stand_ins)
        if name is not None:
            raise tool_refusal.refusal(name, request, self._renderer)

    def _continued(self, request: Request, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """The prompt up to the end of the last message's content, or of its reasoning if it has none."""
        *history, last = messages
        if request.add_generation_prompt:
            raise _cannot_continue("`add_generation_prompt` is true")
        if last["role"] != "assistant" or "tool_calls" in last:
            raise _cannot_continue("the last message is not an assistant's text")
        content, reasoning, end = last["content"], reasoning_of(last), self._stand_ins.end

        def render(*final: Json, switches: Json = variables) -> str:
            return "".join(self._repaired([*history, *final], switches, open_turn=not final)(tools))

        if reasoning:
            text = render(with_reasoning(last, f"{reasoning}{end} "))
            if end not in text:
                opened = render(switches=thinking_switches(True) | variables)
                return self._with_reasoning(opened, reasoning, content)
        if content or not reasoning:
            text = render(last | {"content": f"{content}{end} "})
        before, found, after = text.partition(end)
        if not found:
            raise _cannot_continue("the chat template doesn't show the last message")
        return before if after.startswith(" ") else before.rstrip()  # trim as the template would have

    def _with_reasoning(self, opened: str, reasoning: str, content: str) -> str:
        """For templates that drop a finished message's reasoning: write it into an open turn."""
        if len(self._think) < 2:
            raise _cannot_continue("this model has no place for reasoning")
        opener, closer = map(self._stand_ins.mark, self._think)
        first, before_closer, after_closer = self._marker_table.format.reasoning_padding
        if not self._marker_table.ends_in_reasoning(self._encode(opened)):
            opened += opener + first
        return opened + reasoning + (before_closer + closer + after_closer + content if content else "")


def _cannot_continue(reason: str) -> RequestError:
    return RequestError(f"`continue_final_message` is true, but {reason}", param="continue_final_message")
