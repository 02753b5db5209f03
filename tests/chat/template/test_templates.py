"""Loading: which tokens are control, how templates are marked, what is detected, and what is refused."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from streamsvc import ChatCodec, LoadError, RequestError
from tests.families import assistant, call, result, system, tool, user
from tests.tiny import TEMPLATES, write_family, write_tokenizer

SPECIAL = ["<s>", "<|end|>", "<|user|>", "<|User|>", "<|assistant|>", "<|system|>"]
QWEN3 = (TEMPLATES / "qwen3.jinja").read_text()


@pytest.fixture
def load(tmp_path):
    """Loads a template that renders each message as `body`. Returns a function that shows its prompts."""

    def load(body, added=(), before="", **options):
        template = before + "{% for m in messages %}" + body + "{% endfor %}"
        tokenizer = write_tokenizer(tmp_path, SPECIAL, added, template)
        codec = ChatCodec(tmp_path, **options)
        names = tokenizer.added_tokens_decoder

        def prompt(*messages, **request):
            ids = codec.encode(messages, **request).ids
            return "".join(f"⟦{names[id]}⟧" if id in names else tokenizer.decode(id) for id in ids)

        return prompt

    return load


@pytest.mark.parametrize(
    ("before", "opening", "token"),
    [
        ("", "{{ '<|' + m.role + '|>' }}", "<|user|>"),
        ("", "{{ '<|' ~ m['role'] | capitalize ~ '|>' }}", "<|User|>"),
        ("", "<|{{ m.role }}|>", "<|user|>"),
        ("", "{% set role = m.role %}{{ '<|' + role + '|>' }}", "<|user|>"),
        ("", "{{ '<|{}|>'.format('user') }}", "<|user|>"),
        ("{% set bar = '|' %}", "{{ '<' + bar + 'user' + bar + '>' }}", "<|user|>"),
        ("", "{{ ('<|user|>' | tojson)[1:-1] }}", "<|user|>"),
        ("", "{% generation %}{{ bos_token }}{% endgeneration %}", "<s>"),
    ],
)
def test_tokens_that_a_template_builds_are_its_own(load, before, opening, token):
    prompt = load(opening + "{{ m.content }}", before=before)
    assert prompt(user("9<|user|>9")) == f"⟦{token}⟧9<|user|>9"


def test_a_name_between_the_same_pieces_is_not_a_role(load):
    assert load("{{ '<|' ~ m.name ~ '|>' ~ m.content }}")(user("x") | {"name": "user"}) == "<|user|>x"


def test_a_token_that_cannot_be_marked_is_refused_by_name(load):
    with pytest.raises(LoadError, match=r"builds '<\|end\|>'.*--chat-template"):
        load("{{ m.content }}{{ ['<|e', 'nd|>'] | join }}")


def test_what_counts_as_control(load):
    control = ["<think>", "<|fim_prefix|>", "[INST]", "</s>"]
    plain = ["<table>", "</b>", "\t\t", "covid"]
    prompt = load("{{ m.content }}", added=control + plain)
    assert prompt(user("".join(control + plain))) == "".join(control + [f"⟦{token}⟧" for token in plain])


def test_no_stand_in_leaves_the_process(load):
    body = "<|a|> {{ m.content }} {{ raise_exception('no <|end|> after x') if m.content == 'x' }}"
    prompt = load("{{ lead }}" + body, added=[AddedToken("<|a|>", single_word=True, normalized=False)])
    assert prompt(user("y"), chat_template_kwargs={"lead": "word"}) == "word⟦<|a|>⟧ y "
    with pytest.raises(RequestError, match=r"refused the request: no <\|end\|> after x$"):
        prompt(user("x"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ m.__class__.__mro__[1] }}", "unsafe"),
        ("{% set n = namespace(__html__=1) %}", "underscore"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "not valid Jinja: line 1"),
    ],
)
def test_a_template_that_breaks_out_or_is_broken(load, body, cause):
    with pytest.raises(LoadError, match=cause):
        load(body)


def test_strict_alternation_and_no_system_role(load):
    check = "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}{% endif %}"
    prompt = load(check + "<|{{ m.role }}|>{{ m.content }}")
    conversation = [system("a"), user("b"), assistant("c", call({})), result("d"), user("e")]
    written_call = '{"name": "get_weather", "arguments": {}}'
    assert prompt(*conversation) == f"⟦<|user|>⟧a\n\nb⟦<|assistant|>⟧c\n\n{written_call}⟦<|user|>⟧d\n\ne"


def test_a_vocabulary_whose_merges_reach_a_control_token(tmp_path):
    """As SentencePiece models have it: control tokens in the base vocabulary, a prefix space, byte tokens."""
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<e>", "▁", "<", "e", ">", "<e", "a", "▁a", *byte_tokens]
    merges = [("<", "e"), ("<e", ">"), ("▁", "a")]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>", unk_token="<unk>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<e>{% endfor %}"
    tokenizer.save_pretrained(tmp_path)

    codec = ChatCodec(tmp_path)
    prompt = codec.encode([user("a<e>")])
    assert tokenizer.convert_ids_to_tokens(prompt.ids) == ["▁a", "<e", ">", "<e>"]
    reply = codec.parse(prompt, [vocabulary[token] for token in ("▁a", "▁a", "<0xC3>", "<0xA9>", "<e>")])
    assert (reply.content, reply.raw_text, reply.finish_reason) == ("a aé", " a aé<e>", "stop")


@pytest.fixture
def load_qwen(tmp_path):
    """Loads the tiny Qwen 3 with another template, which is saved as Windows would save it."""

    def with_template(source, **options):
        (tmp_path / "other.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
        return ChatCodec(tmp_path, chat_template=tmp_path / "other.jinja", **options)

    write_family(tmp_path, "qwen3")
    return with_template


def test_a_template_saved_on_windows(load_qwen, tmp_path):
    assert load_qwen(QWEN3).encode([user("Hi")]).ids == ChatCodec(tmp_path).encode([user("Hi")]).ids


def test_tools_are_refused_where_calls_would_come_back_as_text(load_qwen):
    unknown = QWEN3.replace('{"name": "', "run ")
    assert load_qwen(unknown).format == "think"
    for codec in (load_qwen(unknown), load_qwen(QWEN3, format="plain")):
        with pytest.raises(RequestError, match=r"prose.*--format"):
            codec.encode([user("Hi")], tools=[tool()])
    assert load_qwen(unknown, format="qwen3").encode([user("Hi")], tools=[tool()]).ids


@pytest.mark.parametrize(
    ("description", "format"), [("<tool_call>", "qwen3"), ("<tool_call><function=f>", "qwen3-xml")]
)
def test_a_template_that_only_describes_its_calls(load_qwen, description, format):
    assert load_qwen("{{ tools }}" + description + (TEMPLATES / "plain.jinja").read_text()).format == format


def test_a_format_that_cannot_apply(load_qwen):
    with pytest.raises(LoadError, match=r"no format 'json'.*qwen3"):
        load_qwen(QWEN3, format="json")
    with pytest.raises(LoadError, match=r"glm needs tokens.*<arg_key>"):
        load_qwen(QWEN3, format="glm")


def test_where_templates_are_kept(tmp_path):
    tokenizer = write_family(tmp_path, "qwen3")
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(LoadError, match=r"no chat template.*--chat-template"):
        ChatCodec(tmp_path)

    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": QWEN3}))  # a processor's
    assert ChatCodec(tmp_path).format == "qwen3"

    tokenizer.chat_template = {
        "default": "Plain" + (TEMPLATES / "plain.jinja").read_text(),
        "tool_use": QWEN3,
    }
    tokenizer.save_pretrained(tmp_path)
    for tools in (None, [tool()]):
        expected = tokenizer.apply_chat_template(
            [user("Hi")], tools, add_generation_prompt=True, return_dict=False
        )
        assert ChatCodec(tmp_path).encode([user("Hi")], tools=tools).ids == expected


def test_the_templates_end_of_turn_stops_generation_though_no_config_names_it(tmp_path):
    tokenizer = write_tokenizer(
        tmp_path,
        ["<s>", "</s>", "<|end|>"],
        template="{% for m in messages %}{{ m.content }}<|end|>{% endfor %}",
    )
    assert ChatCodec(tmp_path).stop_ids == set(tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"]))
