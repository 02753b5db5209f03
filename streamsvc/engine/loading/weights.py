"""Turns a checkpoint's tensors into weights: on the device, in the chosen type and in the kernels' layout.

It takes one tensor at a time, so a model is never in memory twice.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from streamsvc.engine.loading.checkpoint import Checkpoint, StoredTensor
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels.cpu.quantised_panels import QuantisedPanels
from streamsvc_kernels.matrix import FloatMatrix, Layout, Matrix, StackedMatrix
from streamsvc_kernels.quantised import QuantisedRows

# On the CPU, matrices are cut from blocks of at least this size. A small allocation of its own would get no
# huge pages, and streaming it would miss the TLB every 4 kB. The unused end of a block takes no memory.
_BLOCK_BYTES = 2**30
_CACHE_LINE_BYTES = 64


class WeightReader:
    """`on_read` is told how many of the checkpoint's bytes have been read, after each tensor."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        layout: Layout,
        on_read: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self._checkpoint = checkpoint
        self._layout = layout
        self._on_read = on_read
        self._unread = set(checkpoint.names)
        self._bytes_read = 0
        self._rest_of_block = torch.empty(0, dtype=torch.uint8)

    def vector(self, sizes: dict[str, int]) -> Tensor:
        """The vectors of these names and sizes, end to end."""
        parts = [self._read(name, (size,)) for name, size in sizes.items()]
        return torch.cat(cast(list[Tensor], parts)).to(self.device, self.dtype)

    def matrix(self, rows: dict[str, int], columns: int) -> Matrix:
        """The matrices of these names and numbers of rows, one above the other."""
        parts = [self._read(name, (count, columns)) for name, count in rows.items()]
        matrices = [self._pack(part) for part in _join_neighbours(parts)]
        return matrices[0] if len(matrices) == 1 else StackedMatrix(tuple(matrices))

    def embedding_and_head(
        self, embedding_name: str, head_name: str, shape: tuple[int, int], *, tied: bool
    ) -> tuple[Matrix, Matrix]:
        """They are one matrix if they can be. As in transformers, a stored head wins over `tied`."""
        stored_embedding = self._read(embedding_name, shape)
        embedding = self._pack(stored_embedding)
        if tied and head_name not in self._unread:
            return embedding, embedding
        stored_head = self._read(head_name, shape)
        if _are_equal(stored_head, stored_embedding):
            return embedding, embedding
        return embedding, self._pack(stored_head)

    def check_all_read(self) -> None:
        if self._unread:
            name = min(self._unread)
            raise LoadError(f"the checkpoint has the tensor {name}, which its config doesn't call for")

    def _read(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._checkpoint.read(name, shape)
        self._unread.discard(name)
        self._bytes_read += tensor.nbytes
        self._on_read(self._bytes_read)
        return tensor

    def _pack(self, weights: StoredTensor) -> Matrix:
        if isinstance(weights, QuantisedRows):
            if self._layout is Layout.ROWS:
                return weights.to(self.device)
            return QuantisedPanels.pack(weights, partial(self._allocate, dtype=torch.uint8))
        shape = self._layout.codes_shape(len(weights), weights.shape[1], self.dtype)
        return FloatMatrix.pack(weights, self._layout, self._allocate(shape, self.dtype))

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._layout is Layout.ROWS:
            return torch.empty(shape, dtype=dtype, device=self.device)
        size = math.prod(shape) * dtype.itemsize
        if len(self._rest_of_block) < size:
            self._rest_of_block = torch.empty(max(size, _BLOCK_BYTES), dtype=torch.uint8)
        memory = self._rest_of_block[:size]
        self._rest_of_block = self._rest_of_block[size + -size % _CACHE_LINE_BYTES :]
        return memory.view(dtype).view(shape)


def _join_neighbours(parts: list[StoredTensor]) -> list[StoredTensor]:
    """Make one matrix of each two that are stored alike."""
    joined = parts[:1]
    for part in parts[1:]:
        above = joined[-1]
        if isinstance(above, Tensor) and isinstance(part, Tensor):
            joined[-1] = torch.cat([above, part])
        elif isinstance(above, QuantisedRows) and isinstance(part, QuantisedRows) and above.can_join(part):
            joined[-1] = QuantisedRows.concatenate([above, part])
        else:
            joined.append(part)
    return joined


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    if isinstance(a, QuantisedRows) and isinstance(b, QuantisedRows):
        return a.can_join(b) and all(map(torch.equal, a.row_tensors().values(), b.row_tensors().values()))
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
