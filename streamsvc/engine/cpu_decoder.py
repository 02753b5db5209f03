"""The decoder on a processor, where a decode step runs all its layers in one compiled call."""

from torch import Tensor

from streamsvc.engine.config import ModelConfig
from streamsvc.engine.decoder import Batch, Decoder
from streamsvc.engine.weights import Weights
from streamsvc_kernels import cpu


class CpuDecoder(Decoder):
    def __init__(self, config: ModelConfig, weights: Weights, max_len: int) -> None:
        super().__init__(config, weights, cpu, max_len)
        self._decode = cpu.DecodeLayers(weights.layers, config.eps, self.rotations, list(config.windows))

    def _layers(self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        if batch.query_starts is not None or len(x) > cpu.MAX_NUMBA_ROWS:
            return super()._layers(x, residual, batch, cache)
        indexes = batch.positions, batch.slot_mapping, batch.block_tables, batch.lengths
        return self._decode(x, residual, cache, *indexes)
