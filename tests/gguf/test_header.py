"""Headers are parsed as the `gguf` package parses them, and a bad one is refused with its file's name."""

import struct

import gguf
import numpy as np
import pytest

from streamsvc.gguf.header import Array, HeaderCutOff, parse_header, read_header
from streamsvc.gguf.parts import GgufModel, read_first_header
from streamsvc.protocol.errors import LoadError
from tests.gguf.writing import damaged_headers, random_blocks, write_gguf

METADATA = {
    "text": "naïve",
    "count": -3,
    "ratio": 0.5,
    "flag": True,
    "words": ["a", "", "é"],
    "sizes": [1, 2],
}
TENSORS = {
    "vector": np.ones(3, np.float32),
    "matrix": random_blocks(gguf.GGMLQuantizationType.Q4_0, 5, 64),
    "stack": np.ones((2, 3, 4), np.float16),
}


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, TENSORS)


def test_it_agrees_with_the_gguf_package(file):
    header = read_header(file)
    for key, value in METADATA.items():
        if isinstance(value, list):
            assert header.read_array(key, type(value[0])) == value
        else:
            assert header.get(key, type(value)) == value
    assert [(entry.name, entry.shape, entry.type_id, entry.offset) for entry in header.tensors.values()] == [
        (tensor.name, tuple(reversed(tensor.shape)), tensor.tensor_type, tensor.data_offset)
        for tensor in gguf.GGUFReader(file).tensors
    ]


def test_a_key_must_have_the_expected_type(file):
    header = read_header(file)
    assert (header.get("absent", int), header.get("count", float)) == (None, -3.0)
    with pytest.raises(LoadError, match=r"flag in .*model.gguf has the wrong type: bool"):
        header.get("flag", int)


def test_every_cut_within_the_header_is_noticed(file):
    data = file.read_bytes()
    size = read_header(file).size
    for cut in range(4, size):
        with pytest.raises(HeaderCutOff, match=r"model.gguf is cut off"):
            parse_header(data[:cut], file)
    assert parse_header(data[:size], file) == read_header(file)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs", "is not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "only little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "is damaged: it claims"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63), "is damaged: the value at byte 32 claims"),
    ],
)
def test_what_is_no_gguf_is_refused(data, message, file):
    file.write_bytes(data)
    with pytest.raises(LoadError, match=f"model.gguf.* {message}"):
        read_header(file)


def test_random_damage_raises_only_load_errors(file):
    refusals = 0
    for _ in damaged_headers(file, 2000):
        try:
            header = read_header(file)
            for key, value in header.metadata.items():
                if isinstance(value, Array):
                    header.read_array(key, str, int, float, bool)
        except LoadError as error:
            assert str(file) in str(error)
            refusals += 1
    assert 500 < refusals < 2000


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "model.gguf", METADATA, TENSORS, tensors_in_part=1)
    return sorted(tmp_path.glob("*.gguf"))


def test_any_part_leads_to_all(parts):
    for part in parts:
        model = GgufModel.open(part)
        assert [(name, entry.file) for name, entry in model.tensors.items()] == list(
            zip(TENSORS, parts, strict=True)
        )
        assert model.header == read_first_header(part) == read_header(parts[0])


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(LoadError, match=r"the part model-00002-of-00003.gguf is missing"):
        GgufModel.open(parts[0])


def test_a_renamed_part_is_refused(parts):
    renamed = parts[0].rename(parts[0].with_name("whole.gguf"))
    with pytest.raises(LoadError, match=r"whole.gguf is part 1 of 3"):
        GgufModel.open(renamed)


def test_the_parts_must_have_all_the_tensors(parts, tmp_path):
    more = TENSORS | {f"other{index}": TENSORS["vector"] for index in range(3)}
    write_gguf(tmp_path / "other.gguf", tensors=more, tensors_in_part=2)
    (tmp_path / "other-00003-of-00003.gguf").replace(parts[2])
    with pytest.raises(LoadError, match="have 4 tensors, but it says 3"):
        GgufModel.open(parts[0])
