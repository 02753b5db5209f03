"""Explains why a template left a tool out, by taking parts of the request away until it is shown."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from streamsvc.chat.prompt import samples
from streamsvc.chat.prompt.shown_tools import RenderWithTools, is_left_out, name_of
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Request

_VARIABLES_TRIED = 8  # each takes two renderings, and a request may have any number
_LONGEST_NAME = 100  # characters of a name that an error quotes
_SYSTEM_ROLES = ("system", "developer")


class _Trial(NamedTuple):
    cause: str
    param: str
    request: Request  # without the cause


def refusal(name: str, request: Request, renderer: Callable[[Request], RenderWithTools]) -> RequestError:
    problem = f"the chat template leaves the tool {name[:_LONGEST_NAME]!r} out of the prompt"
    for trial in _trials(name, request):
        try:
            if is_left_out(name, trial.request.tools, renderer(trial.request)):
                continue
        except RequestError:  # the template needs the part that was taken away
            continue
        problem += f" because of {trial.cause}; change that, or send the request without the tool"
        return RequestError(problem, code="tool_not_shown", param=trial.param)
    problem += "; change its name or definition, or serve the model with a --chat-template that shows it"
    return RequestError(problem, code="tool_not_shown", param="tools")


def _trials(name: str, request: Request) -> Iterator[_Trial]:
    """The narrower causes come first."""
    variables = request.chat_template_kwargs
    for variable in islice(variables, _VARIABLES_TRIED):
        others = {key: value for key, value in variables.items() if key != variable}
        cause = f"`{variable[:_LONGEST_NAME]}` in `chat_template_kwargs`"
        yield _Trial(cause, "chat_template_kwargs", replace(request, chat_template_kwargs=others))
    if len(variables) > 1:
        without_variables = replace(request, chat_template_kwargs={})
        yield _Trial("`chat_template_kwargs`", "chat_template_kwargs", without_variables)

    if request.thinking is not None:
        param = "reasoning_effort" if request.reasoning_effort else "enable_thinking"
        switches = ("enable_thinking", "thinking")
        others = {key: value for key, value in variables.items() if key not in switches}
        unset = replace(request, enable_thinking=None, reasoning_effort=None, chat_template_kwargs=others)
        yield _Trial("the thinking setting", param, unset)

    dialogue = [message for message in request.messages if message["role"] not in _SYSTEM_ROLES]
    if len(dialogue) < len(request.messages):
        yield _Trial("the system message", "messages", replace(request, messages=dialogue))

    if request.continue_final_message:
        not_continued = replace(request, continue_final_message=False, add_generation_prompt=None)
        yield _Trial("`continue_final_message`", "continue_final_message", not_continued)
    elif request.add_generation_prompt is False:
        opened = replace(request, add_generation_prompt=None)
        yield _Trial("`add_generation_prompt`", "add_generation_prompt", opened)

    one_question = replace(request, messages=[samples.QUESTION], continue_final_message=False)
    yield _Trial("something in `messages`", "messages", one_question)

    alone = [tool for tool in request.tools if name_of(tool) == name]
    if len(alone) < len(request.tools):
        yield _Trial("the number or order of `tools`", "tools", replace(request, tools=alone))

    yield _Trial("several parts of the request together", "messages", Request([samples.QUESTION], alone))
