"""Request fields that other servers have: respelt where we have the setting, refused where we lack it."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

import msgspec

from streamsvc.protocol.errors import RequestError

# Each would change the result, unless it has the value given here or, short of true, is empty or zero.
_LACKING: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    "length_penalty": 1,
    "typical_p": 1,
    "tfs_z": 1,
    "repeat_penalty": 1,
    "skip_special_tokens": True,
    "include_reasoning": True,
    "do_sample": True,
    "num_beams": 1,
    **dict.fromkeys(("system", "instructions", "stop_sequences", "format", "text", "options")),
    "previous_response_id": None,  # the routes that hold turns have taken it out
    **dict.fromkeys(("functions", "function_call", "audio", "web_search_options", "documents")),
    **dict.fromkeys(("chat_template", "add_special_tokens", "truncate_prompt_tokens", "echo", "suffix")),
    **dict.fromkeys(("min_tokens", "max_new_tokens", "max_output_tokens", "n_predict", "prompt_logprobs")),
    **dict.fromkeys(("stop_token_ids", "stop_regex", "include_stop_str_in_output", "no_stop_trim")),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "use_beam_search", "lora_path")),
    **dict.fromkeys(("top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structural_tag")),
}


def refuse_what_would_matter(fields: dict[str, Any], known: Collection[str]) -> None:
    """Any other unknown field is taken to be bookkeeping, such as `user` or `metadata`."""
    for name, value in fields.items():
        if name in known:
            continue
        if name not in _LACKING:
            if meant := get_close_matches(name[:40].lower(), known, 1, cutoff=0.87):
                raise RequestError(f"`{name[:40]}` is no field; did you mean `{meant[0]}`?", param=name[:40])
        elif value != (usual := _LACKING[name]) and (value or usual is True):
            other = "" if usual is None else f" other than {msgspec.json.encode(usual).decode()}"
            raise RequestError(f"`{name}`{other} is not supported", code="unsupported_parameter", param=name)


def with_one_thinking_setting(fields: dict[str, Any]) -> dict[str, Any]:
    """Every common spelling becomes `enable_thinking`, `reasoning_effort` or `thinking_budget`."""
    if isinstance(reasoning := fields.get("reasoning"), dict) and reasoning.get("exclude"):
        raise RequestError(
            "`reasoning.exclude` is not supported", code="unsupported_parameter", param="reasoning"
        )
    rest, settings = dict(fields), dict[str, tuple[str, Any]]()
    for spelling, name, value in _thinking_settings(rest):
        first, earlier = settings.setdefault(name, (spelling, value))
        if earlier != value:
            raise RequestError(f"`{first}` and `{spelling}` disagree", param=spelling)
    return rest | {name: value for name, (_, value) in settings.items()}


_THINKING = {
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
_SWITCH_WORDS = {"enabled": True, "adaptive": True, "disabled": False}


def _thinking_settings(fields: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each spelling that is used, with its setting and value. Those at the top level leave `fields`."""
    for spelling, name in _THINKING.items():
        outer, _, inner = spelling.partition(".")
        if isinstance(value := fields.get(outer), dict):
            value = value.get(inner)
        elif inner:
            continue
        else:
            fields.pop(outer, None)
        if value is not None and value != -1:  # which some clients send for no budget
            yield spelling, name, _SWITCH_WORDS.get(value, value) if isinstance(value, str) else value
    fields.pop("thinking", None)
    fields.pop("reasoning", None)
