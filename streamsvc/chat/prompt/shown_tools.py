"""Finds a tool that a template leaves out of one request's prompt. The encoder then refuses the request.

Searching the prompt for a name proves nothing: other text may hold it, and the template may respell it.
So the request is rendered a second time, with a secret tag after each name. If every tag appears, and
the text is otherwise the prompt's, every tool is shown. That rendering stops at the last tag.

Any other outcome only makes a tool a suspect, since a tag can itself change what a template does.
A suspect is missing if the prompt reads the same without it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from streamsvc.chat.prompt import samples
from streamsvc.chat.template.stand_ins import StandIns, new_secret
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

# Renders one conversation with the given tools, as pieces of marked text.
RenderWithTools = Callable[[list[Json]], Iterable[str]]

_INDEX_DIGITS = 6
_TAG_SECRET = new_secret()[-12:]  # Tagged text is only searched, and never leaves this module.
_TAG = re.compile(f"{_TAG_SECRET}([0-9]{{{_INDEX_DIGITS}}})")

_WORD = re.compile(r"[^\W\d_]+")
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")

# Testing a suspect takes two renderings, so testing them all would take quadratic time.
# Only the first few and the last few are tested.
_SUSPECTS_TESTED_PER_END = 3


def find_missing_tool(
    prompt: str, tools: list[Json], render: RenderWithTools, stand_ins: StandIns
) -> str | None:
    """The name of a tool that `prompt` doesn't show. `prompt` is what `render` gives for `tools`."""
    suspects = _find_suspects(prompt, tools, render, stand_ins)
    if len(suspects) > 2 * _SUSPECTS_TESTED_PER_END:
        suspects = suspects[:_SUSPECTS_TESTED_PER_END] + suspects[-_SUSPECTS_TESTED_PER_END:]
    for name in suspects:
        try:
            if is_left_out(name, tools, render):
                return name
        except RequestError:  # the template takes only certain tools, so the test is inconclusive
            continue
    return None


def is_left_out(name: str, tools: list[Json], render: RenderWithTools) -> bool:
    """Whether the prompt has the same words without this tool. Commas, counts and clocks may differ."""
    others = [tool for tool in tools if tool_name(tool) != name]
    filler = samples.tool()  # with no tools at all, the template would drop their heading too
    with_tool = "".join(render([*tools, filler]))
    without_tool = "".join(render([*others, filler]))
    if with_tool.count(name) != without_tool.count(name):  # a name may have no letters, and so no words
        return False
    return _WORD.findall(with_tool) == _WORD.findall(without_tool)


def tool_name(tool: Json) -> str:
    name: str = tool["function"]["name"]
    return name


def _find_suspects(prompt: str, tools: list[Json], render: RenderWithTools, stand_ins: StandIns) -> list[str]:
    """The names of the tools that a rendering with tagged names does not prove to be shown."""
    names = list(dict.fromkeys(map(tool_name, tools)))
    tags = {name: f"{_TAG_SECRET}{index:0{_INDEX_DIGITS}}" for index, name in enumerate(names)}
    tagged_tools = [_with_name(tool, tool_name(tool) + tags[tool_name(tool)]) for tool in tools]

    unseen_indices = set(range(len(names)))
    untagged_pieces = []
    try:
        pieces = iter(render(tagged_tools))
        for piece in pieces:
            if _TAG_SECRET in piece:
                unseen_indices.difference_update(map(int, _TAG.findall(piece)))
                piece = _TAG.sub("", piece)
            untagged_pieces.append(piece)
            if not unseen_indices:
                break
        untagged = "".join(untagged_pieces)
        if not unseen_indices and prompt.startswith(untagged):
            return []
        untagged += _TAG.sub("", "".join(pieces))
    except RequestError:  # the template checks names, and refuses the tagged ones
        return names

    if unseen_indices:
        return [names[index] for index in sorted(unseen_indices)]
    # A template that drops a tool for its very name shows the tagged one. The prompt then lacks that name.
    lost_words = _word_counts(stand_ins.unmark(untagged)) - _word_counts(stand_ins.unmark(prompt))
    return [name for name in names if _word_counts(name).keys() <= lost_words.keys()]


def _with_name(tool: Json, name: str) -> Json:
    return tool | {"function": tool["function"] | {"name": name}}


def _word_counts(text: str) -> Counter[str]:
    return Counter(_WORD_OR_NUMBER.findall(text.casefold()))
