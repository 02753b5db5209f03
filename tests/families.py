"""The models of the chat tests: a tiny one for each format, and the real families if they are at hand.

STREAMSVC_FAMILIES names a folder with `build.py`, which assembles the real tokenizers, and their templates.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache, cached_property
from pathlib import Path
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from streamsvc import ChatCodec, LoadError
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from tests import tiny

REAL = {
    "qwen3": "qwen3",
    "qwen3.5": "qwen3-xml",
    "qwen3.5/qwen3.5-small": "qwen3-xml",
    "qwen3.5/qwen3.6": "qwen3-xml",
    "qwen3.5/qwen3.8": "qwen3-xml",
    "gemma4": "gemma4",
    "gemma4/31b-2026-07": "gemma4",
    "glm": "glm",
    "gpt-oss": "harmony",
    "deepseek-v3.1": "deepseek",
    "llama3.1": "llama3",
    "phi3": "plain",
}
FORMATS = {f"tiny-{name}": tiny.FORMAT_OF.get(name, name) for name in tiny.TOKENS} | REAL
WITHOUT_TOOLS = ("tiny-plain", "phi3", "deepseek-v3.1")  # their templates don't show them
WITHOUT_PAST_CALLS = ("tiny-plain", "phi3", "tiny-taught")  # their templates don't show them

# Only the tests that name one of these run on it. Each has its name on the hub, and its format.
ON_THE_HUB = {"smollm3": ("HuggingFaceTB/SmolLM3-3B", "qwen3")}

_scratch = tempfile.TemporaryDirectory(prefix="streamsvc-tests-")


def having(*formats, variants=True):
    """Parametrise `family` over the models with one of these formats, or over all."""
    names = [
        n for n, format in FORMATS.items() if format in (formats or [format]) and (variants or "/" not in n)
    ]
    return pytest.mark.parametrize("family", names, indirect=True)


def only(*names):
    return pytest.mark.parametrize("family", names, indirect=True)


@cache
def _folder(name):
    if name.startswith("tiny-"):
        folder = Path(_scratch.name) / name
        tiny.write_family(folder, name.removeprefix("tiny-"))
        return folder
    if name in ON_THE_HUB:
        return _small_files(ON_THE_HUB[name][0])
    built = Path(__file__).parents[1] / ".cache" / "families"
    subprocess.run([sys.executable, _source() / "build.py", built, name], check=True, capture_output=True)
    return built / name


def _small_files(hub_name):
    try:
        return ModelFiles.find(hub_name).folder
    except LoadError as error:
        pytest.skip(f"the tokenizer and template can't be fetched: {error}")


def _source():
    if not os.environ.get("STREAMSVC_FAMILIES"):
        pytest.skip("STREAMSVC_FAMILIES is not set, so the real tokenizers and templates are not at hand")
    return Path(os.environ["STREAMSVC_FAMILIES"])


@cache
def _tokenizers(folder):
    """transformers' tokenizer, and a copy that knows no added token."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
    return tokenizer, Tokenizer.from_str(json.dumps(spec))


@cache
class Family:
    def __init__(self, name):
        base, _, variant = name.partition("/")
        self.name = name
        self.format = ON_THE_HUB[name][1] if name in ON_THE_HUB else FORMATS[name]
        self.folder = _folder(base)
        self.template = _source() / base / "variants" / f"{variant}.jinja" if variant else None
        self.tokenizer, self._plain = _tokenizers(self.folder)
        self.control = self.tokenizer.get_added_vocab()  # in these models, every added token
        self._spelling = {id: token for token, id in self.control.items()}
        self.takes_tools = name not in WITHOUT_TOOLS

    @cached_property
    def inner_codec(self):
        """The `Codec` that a pipeline uses."""
        return ModelFiles.find(self.folder).load_codec(CodecOptions(chat_template=self.template))

    @cached_property
    def codec(self):
        """The public `ChatCodec`. It shares `inner_codec`, since loading a real tokenizer takes seconds."""
        with patch.object(ModelFiles, "load_codec", return_value=self.inner_codec):
            return ChatCodec(self.folder, chat_template=self.template)

    def reference(self, messages, chat_template_kwargs=None, **options):
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        source = self.template and self.template.read_text()
        variables = chat_template_kwargs or {}
        return self.tokenizer.apply_chat_template(
            messages, chat_template=source, return_dict=False, **options, **variables
        )

    def ids(self, marked, *, by_letter=False):
        """The ids of text in which `⟦X⟧` is the control token X, and everything else is ordinary tokens."""
        ids = []
        for index, part in enumerate(re.split("[⟦⟧]", marked)):
            if index % 2:
                ids.append(self.control[part])
            else:
                for piece in part if by_letter else [part]:
                    ids += self._plain.encode(piece, add_special_tokens=False).ids
        return ids

    def marked(self, ids):
        """The inverse of `ids`."""
        parts, run = [], []
        for id in [*ids, None]:
            if id is None or id in self._spelling:
                parts += [self._plain.decode(run), "" if id is None else f"⟦{self._spelling[id]}⟧"]
                run = []
            else:
                run.append(id)
        return "".join(parts)

    def prompt(self, messages, **request):
        return self.marked(self.codec.encode(messages, **request).ids)

    def controls(self, ids):
        return [self._spelling[id] for id in ids if id in self._spelling]


def tool(name="get_weather", description="Gives the weather.", **properties):
    parameters = {
        "type": "object",
        "properties": properties or {"city": {"type": "string"}, "days": {"type": "integer"}},
    }
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def call(arguments, id="call_a", name="get_weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def assistant(content="", *calls, **fields):
    return {"role": "assistant", "content": content, **fields} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def result(content, id="call_a"):
    return {"role": "tool", "tool_call_id": id, "content": content}
