"""Turns a checkpoint's tensors into weights: on the device, in the chosen type and in the kernels' layout.

It takes one tensor at a time, so a model is never in memory twice.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from streamsvc.engine.loading.checkpoint import Checkpoint
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels.matrix import Layout, Matrix

# On the CPU, matrices are cut from blocks of at least this size. A small allocation of its own would get no
# huge pages, and streaming it would miss the TLB every 4 kB. The unused end of a block takes no memory.
_BLOCK_BYTES = 2**30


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
        self._rest_of_block = torch.empty(0, dtype=dtype)

    def vector(self, sizes: dict[str, int]) -> Tensor:
        """The vectors of these names and sizes, end to end."""
        parts = [self._read(name, (size,)) for name, size in sizes.items()]
        return torch.cat(parts).to(self.device, self.dtype)

    def matrix(self, rows: dict[str, int], columns: int) -> Matrix:
        """The matrices of these names and numbers of rows, one above the other."""
        parts = [self._read(name, (count, columns)) for name, count in rows.items()]
        return self._pack(parts[0] if len(parts) == 1 else torch.cat(parts))

    def embedding_and_head(
        self, embedding_name: str, head_name: str, shape: tuple[int, int], *, tied: bool
    ) -> tuple[Matrix, Matrix]:
        """They are one matrix if they can be. As in transformers, a stored head wins over `tied`."""
        stored_embedding = self._read(embedding_name, shape)
        embedding = self._pack(stored_embedding)
        if tied and head_name not in self._unread:
            return embedding, embedding
        stored_head = self._read(head_name, shape)
        if torch.equal(stored_head, stored_embedding):
            return embedding, embedding
        return embedding, self._pack(stored_head)

    def check_all_read(self) -> None:
        if self._unread:
            name = min(self._unread)
            raise LoadError(f"the checkpoint has the tensor {name}, which its config doesn't call for")

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._checkpoint.read(name, shape)
        self._unread.discard(name)
        self._bytes_read += tensor.nbytes
        self._on_read(self._bytes_read)
        return tensor

    def _pack(self, weights: Tensor) -> Matrix:
        shape = self._layout.codes_shape(len(weights), weights.shape[1], self.dtype)
        return Matrix.pack(weights, self._layout, self._allocate(shape))

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        if self._layout is Layout.ROWS:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        size = math.prod(shape)
        if len(self._rest_of_block) < size:
            self._rest_of_block = torch.empty(
                max(size, _BLOCK_BYTES // self.dtype.itemsize), dtype=self.dtype
            )
        memory, self._rest_of_block = self._rest_of_block.tensor_split([size])
        return memory.view(shape)
