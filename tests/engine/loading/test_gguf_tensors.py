"""Each type of GGUF tensor is read exactly as the `gguf` package decodes it."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as TensorType

from streamsvc.engine.loading import gguf_tensors
from streamsvc.engine.loading.gguf_tensors import check_extents, read_tensor, stored_size
from streamsvc.gguf.header import read_header
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels.quantised import QuantisedRows
from tests.gguf.writing import random_blocks, write_gguf

QUANTISED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]


def entries_of(folder, **tensors):
    return list(read_header(write_gguf(folder / "model.gguf", tensors=tensors)).tensors.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales include infinities and NaNs
@pytest.mark.parametrize("name", QUANTISED)
def test_repacking_changes_no_weight(name, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_CHUNK_BYTES", 5000)  # so that chunks end within rows
    blocks, tensor_type = random_blocks(TensorType[name], rows=131, columns=768)
    (entry,) = entries_of(tmp_path, matrix=(blocks, tensor_type))
    matrix = read_tensor(entry)
    assert isinstance(matrix, QuantisedRows)
    np.testing.assert_array_equal(matrix.dense().numpy(), gguf.dequantize(blocks, tensor_type), strict=True)
    assert stored_size(entry) == blocks.nbytes
    assert matrix.nbytes < 1.06 * blocks.nbytes
    assert (matrix.offsets is None) == (matrix.encoding.offset_type is None)


@pytest.mark.parametrize(
    ("name", "dtype"), [("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16)]
)
def test_floats_keep_their_type(name, dtype, tmp_path):
    values = torch.randn(5, 7)
    (entry,) = entries_of(
        tmp_path, matrix=(gguf.quantize(values.numpy(), TensorType[name]), TensorType[name])
    )
    torch.testing.assert_close(read_tensor(entry), values.to(dtype), rtol=0, atol=0)


def test_another_type_is_refused_by_name(tmp_path):
    (entry,) = entries_of(tmp_path, matrix=random_blocks(TensorType.Q3_K, 2, 256))
    with pytest.raises(LoadError, match=r"matrix \(Q3_K\) in .*model.gguf.*Q4_K.*--upstream"):
        stored_size(entry)
    with pytest.raises(LoadError, match="the unknown type 999"):
        stored_size(entry._replace(type_id=999))


def test_rows_must_be_whole_blocks(tmp_path):
    (entry,) = entries_of(tmp_path, matrix=random_blocks(TensorType.Q8_0, 8, 96))
    with pytest.raises(LoadError, match=r"matrix \(Q4_K\).*whole blocks"):
        stored_size(entry._replace(type_id=TensorType.Q4_K))


def test_tensors_must_not_overlap(tmp_path):
    blocks = random_blocks(TensorType.Q4_0, 4, 64)
    first, second = entries_of(tmp_path, first=blocks, second=blocks)
    check_extents([first, second])
    with pytest.raises(LoadError, match=r"first \(Q8_0\).*overlaps second"):
        check_extents([first._replace(type_id=TensorType.Q8_0), second])


def test_a_cut_off_file_is_refused_before_and_while_reading(tmp_path):
    blocks = random_blocks(TensorType.Q6_K, 16, 256)
    entries = entries_of(tmp_path, first=blocks, second=blocks)
    file = entries[0].file
    file.write_bytes(file.read_bytes()[:-100])
    message = r"cut off.*second \(Q6_K\) in .*model.gguf"
    with pytest.raises(LoadError, match=message):
        check_extents(entries)
    with pytest.raises(LoadError, match=message):
        read_tensor(entries[1])
