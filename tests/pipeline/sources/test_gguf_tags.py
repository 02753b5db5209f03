"""A tag chooses one of a repository's GGUF files."""

import pytest

from streamsvc.pipeline.sources.gguf_tags import choose_file, has_only_ggufs
from streamsvc.protocol.errors import LoadError

FILES = [
    "README.md",
    "config.json",
    "BF16/Model-BF16-00002-of-00002.gguf",
    "BF16/Model-BF16-00001-of-00002.gguf",
    "Model-Q4_K_M.gguf",
    "Model-Q4_K_S.gguf",
    "Model-UD-Q4_K_M.gguf",
    "Model-UD-Q4_K_XL.gguf",
    "Model-IQ4_XS-imatrix-v2.gguf",
    "Model.f16.gguf",
    "Model.q8_0.gguf",
    "Model.imatrix.gguf",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "mtp-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "Model-Q4_K_M.gguf"),
        ("ud-q4_k_m", "Model-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "Model-UD-Q4_K_XL.gguf"),
        ("F16", "Model.f16.gguf"),
        ("BF16", "BF16/Model-BF16-00001-of-00002.gguf"),
        ("Q8_0", "Model.q8_0.gguf"),
        ("IQ4_XS", "Model-IQ4_XS-imatrix-v2.gguf"),
        ("Model-Q4_K_S.gguf", "Model-Q4_K_S.gguf"),
        ("Model-BF16-00002-of-00002.gguf", "BF16/Model-BF16-00001-of-00002.gguf"),
        ("", "Model-Q4_K_M.gguf"),
    ],
)
def test_a_tag_finds_its_file(tag, file):
    assert choose_file("owner/repo", FILES, tag) == file


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_XS", "F32", "Q2_K", ".*"])
def test_an_unknown_tag_lists_those_that_exist(tag):
    known = "BF16, IQ4_XS, Q4_K_M, Q4_K_S, UD-Q4_K_M, UD-Q4_K_XL, f16, q8_0"
    with pytest.raises(LoadError, match=f"owner/repo has no GGUF with the tag .*; it has {known}$"):
        choose_file("owner/repo", FILES, tag)


def test_without_a_tag_a_type_that_runs_is_preferred():
    assert choose_file("owner/repo", ["m-IQ2_M.gguf", "m-F16.gguf", "m-Q8_0.gguf"], "") == "m-Q8_0.gguf"
    assert choose_file("owner/repo", ["mmproj.gguf", "model.gguf"], "") == "model.gguf"


def test_safetensors_win_over_ggufs():
    assert has_only_ggufs(FILES)
    assert not has_only_ggufs([*FILES, "model.safetensors"])
    assert not has_only_ggufs(["config.json", "mmproj-F16.gguf"])
