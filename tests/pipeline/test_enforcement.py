"""Constraints from the request to the sampler, on models that would never follow them by themselves."""

import json

import jsonschema
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from streamsvc import LLM
from streamsvc.backends.interface import Job, Sampling
from streamsvc.backends.matcher import grammar_tokenizer
from tests.chat.grammar.test_constraints import (
    SMALL,
    WORD,
    check_calls,
    closed,
    json_schema,
    strict,
    with_tools,
)
from tests.chat.grammar_walk import Guided
from tests.engine.checkpoints import engine_over, load_runner
from tests.families import user

PLACE = closed(city=WORD, floor=SMALL, kind={"enum": ["home", "</think>", "<|im_end|>"]})
NESTED = closed(name=WORD, places={"type": "array", "items": PLACE, "minItems": 1, "maxItems": 2})


@with_tools
def test_random_weights_make_a_call_that_fits(family, tmp_path):
    codec, sizes = family.inner_codec, {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    vocab_size = len(codec.vocabulary.bytes) + 7
    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(vocab_size=vocab_size, **sizes, **heads)).save_pretrained(tmp_path)
    engine = engine_over(load_runner(tmp_path, max_model_len=4096))
    engine.constraints.tokenizer = grammar_tokenizer(codec.token_table(), vocab_size)

    guided = Guided(family, tools=[strict(NESTED)], tool_choice="required", thinking_budget=8)
    outputs = {seed: [] for seed in range(3)}
    for seed in outputs:
        sampling = Sampling(temperature=1.0, seed=seed)
        engine.add(seed, Job(guided.prompt.ids, 3000, codec.stop_ids, sampling, guided.constraint))
    while engine.busy:
        for seed, output in engine.step().items():
            outputs[seed] += output.token_ids
    for ids in outputs.values():
        check_calls(family.codec.parse(guided.prompt, ids), NESTED)


def test_smollm_at_temperature_1_answers_in_a_nested_schema(smollm):
    asked = {"response_format": json_schema(NESTED), "temperature": 1, "max_tokens": 400, "logprobs": True}
    with LLM(smollm) as llm:
        replies = llm.chat([[user(f"Describe person {n} as JSON.")] for n in range(50)], seed=1, **asked)
    assert [reply.finish_reason for reply in replies] == ["stop"] * 50
    for reply in replies:
        jsonschema.validate(json.loads(reply.content), NESTED)
        assert b"".join(bytes(token.bytes) for token in reply.logprobs).decode() == reply.content
