"""A GGUF file alone gives the prompts, stop tokens and sampling defaults of the model's folder."""

import json
import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as TensorType
from gguf import TokenType
from transformers import AutoModelForCausalLM

from streamsvc import LLM, ChatCodec, LoadError
from streamsvc.pipeline.model_files import ModelFiles
from tests import tiny, trained
from tests.backends.upstream.fake_engines import Vllm, in_front_of, running
from tests.chat.outputs import summary
from tests.families import Family, assistant, call, only, result, tool, user
from tests.gguf.writing import (
    config_metadata,
    model_tensors,
    random_blocks,
    vocabulary_metadata,
    write_gguf,
)


def convert(family, folder, changes=None):
    """The engine has neither its architecture nor its tensor's type."""
    metadata = vocabulary_metadata(family.folder, tokenizer=family.tokenizer) | (changes or {})
    metadata = {key: value for key, value in metadata.items() if value is not None}
    tensors = {"token_embd.weight": random_blocks(TensorType.IQ1_S, 1, 256)}
    return write_gguf(folder / "model.gguf", metadata, tensors, architecture="novel")


@only(*(f"tiny-{name}" for name in tiny.TOKENS))
def test_prompts_are_the_folders_and_control_tokens_in_them_stay_text(family, tmp_path):
    codec = ChatCodec(convert(family, tmp_path))
    assert codec.format == family.format
    assert codec.stop_ids >= family.codec.stop_ids

    def encode(codec, text):
        if not family.takes_tools:
            return codec.encode([user(text)]).ids
        messages = [user(text), assistant("", call({"city": "Paris"})), result(text)]
        return codec.encode(messages, tools=[tool()]).ids

    literals = " ".join(family.control)
    assert encode(codec, literals) == encode(family.codec, literals)
    assert family.controls(encode(codec, literals)) == family.controls(encode(codec, "harmless"))


@only("phi3")
def test_a_sentencepiece_vocabulary_gives_the_folders_prompts(family, tmp_path):
    metadata = vocabulary_metadata(family.folder, "llama", "default", family.tokenizer)
    codec = ChatCodec(write_gguf(tmp_path / "model.gguf", metadata, architecture="phi3"))
    messages = [user(" Say <|end|> or </s> 🦙"), assistant("<|user|>"), user("Again")]
    prompt = codec.encode(messages)
    assert prompt.ids == family.codec.encode(messages).ids
    assert codec.parse(prompt, family.ids("Hello 🦙⟦<|end|>⟧")).content == "Hello 🦙"


def test_a_word_in_the_vocabulary_cannot_reach_a_control_token(tmp_path):
    """With this rule, a word that is in the vocabulary becomes that token with no merges."""
    family = Family("tiny-plain")
    metadata = vocabulary_metadata(family.folder, tokenizer=family.tokenizer)
    tokens = [*metadata["tokenizer.ggml.tokens"], "SECRET"]
    types = [*metadata["tokenizer.ggml.token_type"], int(TokenType.CONTROL)]
    changes = {
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
    }
    codec = ChatCodec(convert(family, tmp_path, changes))
    assert tokens.index("SECRET") not in codec.encode([user("SECRET")]).ids


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("tiny-harmony", ["<|return|>", "<|call|>"]),
        ("tiny-gemma4", ["<eos>", "<turn|>", "<|tool_response>"]),
        ("tiny-llama3", ["<|eot_id|>", "<|eom_id|>"]),
    ],
)
def test_stop_tokens_that_the_file_does_not_name_are_found(name, stops, tmp_path):
    family = Family(name)
    assert ChatCodec(convert(family, tmp_path)).stop_ids == {family.control[stop] for stop in stops}


def test_the_files_end_of_message_token_stops(tmp_path):
    family = Family("tiny-plain")
    id = family.control["<|image_pad|>"]
    assert id in ChatCodec(convert(family, tmp_path, {"tokenizer.ggml.eom_token_id": id})).stop_ids


def test_a_separate_template_for_tools_is_used(tmp_path):
    family = Family("tiny-qwen3")
    changes = {"tokenizer.chat_template.tool_use": "With tools:" + family.tokenizer.chat_template}
    codec = ChatCodec(convert(family, tmp_path, changes))
    assert family.marked(codec.encode([user("Hi")], tools=[tool()]).ids).startswith("With tools:")
    assert codec.encode([user("Hi")]).ids == family.reference([user("Hi")])


def test_a_base_model_needs_a_template(tmp_path):
    family = Family("tiny-plain")
    file = convert(family, tmp_path, {"tokenizer.chat_template": None})
    with pytest.raises(LoadError, match="has no chat template"):
        ChatCodec(file)
    codec = ChatCodec(file, chat_template=tiny.TEMPLATES / "plain.jinja")
    assert codec.encode([user("Hi")]).ids == family.reference([user("Hi")])


def test_sampling_defaults(tmp_path):
    def defaults(**keys):
        metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
        return ModelFiles.find(write_gguf(tmp_path / "model.gguf", metadata)).sampling_defaults()

    assert defaults() == {"temperature": 0.0}
    assert defaults(temp=0.6, top_k=20, top_p=0.95, min_p=0.05, penalty_repeat=1.1) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
    }
    with pytest.raises(LoadError, match=r"general.sampling .*model.gguf.*top_p"):
        defaults(top_p=2.0)


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(LoadError, match="is not a folder or a GGUF file"):
        ChatCodec("absent/model.gguf")
    convert(Family("tiny-plain"), tmp_path)
    with pytest.raises(LoadError, match=r"a folder of GGUF files, so name one, such as .*model.gguf"):
        ChatCodec(tmp_path)


def test_inspect_works_without_torch(tmp_path):
    """The command blocks the import of torch, so this fails if the GGUF code needs it."""
    family = Family("tiny-qwen3")
    command = [sys.executable, "-m", "streamsvc", "inspect", convert(family, tmp_path), "-"]
    printed = subprocess.check_output(command, input=json.dumps({"messages": [user("Hi")]}), text=True)
    *tokens, _ = printed.splitlines()
    assert [int(line.split()[0]) for line in tokens] == family.reference([user("Hi")])


def test_a_trained_model_answers_from_a_split_file(trained_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(trained_folder)
    metadata = config_metadata(model.config) | vocabulary_metadata(trained_folder)
    tensors = model_tensors(model, lambda name: TensorType.BF16)
    file = write_gguf(tmp_path / "model.gguf", metadata, tensors, architecture="qwen3", tensors_in_part=9)
    with LLM(file, max_running=4) as llm:
        reply = llm.chat(trained.QUESTION, tools=trained.TOOLS)
    assert summary(reply) == (trained.REASONING, trained.ANSWER, [("get_weather", trained.ARGUMENTS)])


async def test_an_upstream_engine_can_serve_any_architecture(tmp_path):
    fake = Vllm("Hi⟦<|im_end|>⟧")
    async with running(fake) as url, in_front_of(url, convert(fake.family, tmp_path)) as pipeline:
        assert pipeline.codec.token_table() == fake.family.inner_codec.token_table()


def test_a_file_needs_no_suffix(tmp_path):
    convert(Family("tiny-plain"), tmp_path)
    (tmp_path / "sha256-0123").symlink_to("model.gguf")
    messages = [{"role": "user", "content": "Hi"}]
    expected = ChatCodec(tmp_path / "model.gguf").encode(messages).ids
    assert ChatCodec(tmp_path / "sha256-0123").encode(messages).ids == expected
