"""Translates the many ways in which clients turn thinking on, or limit it, into our three fields.

Those are `enable_thinking`, `reasoning_effort` and `thinking_budget`. `parse_request` calls this before it
validates a request.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from streamsvc.protocol.errors import RequestError

# Each alias, with the field of ours that it sets. A dot leads into an object.
_ALIASES = {
    "enable_thinking": "enable_thinking",
    "think": "enable_thinking",
    "thinking": "enable_thinking",
    "thinking.type": "enable_thinking",
    "reasoning.enabled": "enable_thinking",
    "chat_template_kwargs.enable_thinking": "enable_thinking",
    "chat_template_kwargs.thinking": "enable_thinking",
    "reasoning_effort": "reasoning_effort",
    "reasoning.effort": "reasoning_effort",
    "thinking_budget": "thinking_budget",
    "thinking_token_budget": "thinking_budget",
    "thinking.budget_tokens": "thinking_budget",
    "reasoning.max_tokens": "thinking_budget",
}
_TOP_LEVEL_ALIASES = {alias for alias in _ALIASES if "." not in alias}
_SWITCH_WORDS = {"enabled": True, "adaptive": True, "disabled": False}
_NO_BUDGET = -1  # as some clients write it


class _ThinkingSetting(NamedTuple):
    alias: str  # as the client wrote it
    field: str
    value: Any


def normalise_thinking_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A copy of the request's fields with ours in place of the aliases. Aliases that disagree are refused."""
    reasoning = fields.get("reasoning")
    if isinstance(reasoning, dict) and reasoning.get("exclude"):
        problem = "`reasoning.exclude` is not supported"
        raise RequestError(problem, code="unsupported_parameter", param="reasoning")

    settings: dict[str, _ThinkingSetting] = {}
    for setting in _given_settings(fields):
        first = settings.setdefault(setting.field, setting)
        if first.value != setting.value:
            raise RequestError(f"`{first.alias}` and `{setting.alias}` disagree", param=setting.alias)

    other_fields = {name: value for name, value in fields.items() if not _is_translated(name, value)}
    return other_fields | {field: setting.value for field, setting in settings.items()}


def _given_settings(fields: dict[str, Any]) -> Iterator[_ThinkingSetting]:
    for alias, field in _ALIASES.items():
        outer, _, inner = alias.partition(".")
        value = fields.get(outer)
        if isinstance(value, dict):
            value = value.get(inner)
        elif inner:
            continue
        if value is None or value == _NO_BUDGET:
            continue
        if isinstance(value, str):
            value = _SWITCH_WORDS.get(value, value)
        yield _ThinkingSetting(alias, field, value)


def _is_translated(name: str, value: Any) -> bool:
    """Whether a top-level field is replaced by ours. `chat_template_kwargs` stays, for the template."""
    if name in ("thinking", "reasoning"):
        return True
    return name in _TOP_LEVEL_ALIASES and not isinstance(value, dict)
