"""Explains why a template left a tool out, by taking parts of the request away until it is shown.

The encoder calls this once `shown_tools.py` has found such a tool, so that the error can name the cause.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from streamsvc.chat.prompt import samples
from streamsvc.chat.prompt.shown_tools import RenderWithTools, is_left_out, tool_name
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Request

_MAX_VARIABLES_TESTED = 8  # each takes two renderings, and a request may have any number
_MAX_QUOTED_LENGTH = 100  # characters of a name that an error quotes
_SYSTEM_ROLES = ("system", "developer")


class _PossibleCause(NamedTuple):
    description: str
    param: str  # the field that the error names
    request_without: Request  # the request with this cause taken away


def explain_missing_tool(
    name: str, request: Request, renderer_for: Callable[[Request], RenderWithTools]
) -> RequestError:
    problem = f"the chat template leaves the tool {name[:_MAX_QUOTED_LENGTH]!r} out of the prompt"
    for cause in _possible_causes(name, request):
        try:
            if is_left_out(name, cause.request_without.tools, renderer_for(cause.request_without)):
                continue
        except RequestError:  # the template needs the part that was taken away
            continue
        problem += f" because of {cause.description}; change that, or send the request without the tool"
        return RequestError(problem, code="tool_not_shown", param=cause.param)
    problem += "; change its name or definition, or serve the model with a --chat-template that shows it"
    return RequestError(problem, code="tool_not_shown", param="tools")


def _possible_causes(name: str, request: Request) -> Iterator[_PossibleCause]:
    """The narrower causes come first."""
    variables = request.chat_template_kwargs
    for variable in islice(variables, _MAX_VARIABLES_TESTED):
        others = {key: value for key, value in variables.items() if key != variable}
        description = f"`{variable[:_MAX_QUOTED_LENGTH]}` in `chat_template_kwargs`"
        without_variable = replace(request, chat_template_kwargs=others)
        yield _PossibleCause(description, "chat_template_kwargs", without_variable)
    if len(variables) > 1:
        without_variables = replace(request, chat_template_kwargs={})
        yield _PossibleCause("`chat_template_kwargs`", "chat_template_kwargs", without_variables)

    if request.thinking is not None:
        param = "reasoning_effort" if request.reasoning_effort else "enable_thinking"
        switches = ("enable_thinking", "thinking")
        others = {key: value for key, value in variables.items() if key not in switches}
        default_thinking = replace(
            request, enable_thinking=None, reasoning_effort=None, chat_template_kwargs=others
        )
        yield _PossibleCause("the thinking setting", param, default_thinking)

    other_messages = [message for message in request.messages if message["role"] not in _SYSTEM_ROLES]
    if len(other_messages) < len(request.messages):
        yield _PossibleCause("the system message", "messages", replace(request, messages=other_messages))

    if request.continue_final_message:
        not_continued = replace(request, continue_final_message=False, add_generation_prompt=None)
        yield _PossibleCause("`continue_final_message`", "continue_final_message", not_continued)
    elif request.add_generation_prompt is False:
        with_open_turn = replace(request, add_generation_prompt=None)
        yield _PossibleCause("`add_generation_prompt`", "add_generation_prompt", with_open_turn)

    one_question = replace(request, messages=[samples.QUESTION], continue_final_message=False)
    yield _PossibleCause("something in `messages`", "messages", one_question)

    only_this_tool = [tool for tool in request.tools if tool_name(tool) == name]
    if len(only_this_tool) < len(request.tools):
        yield _PossibleCause(
            "the number or order of `tools`", "tools", replace(request, tools=only_this_tool)
        )

    minimal = Request([samples.QUESTION], only_this_tool)
    yield _PossibleCause("several parts of the request together", "messages", minimal)
