"""Replaces the decode steps of small batches with one compiled call each, as graphs do on CUDA."""

from functools import partial

import numba
import numpy as np

from streamsvc.engine.runner import Runner, Steps
from streamsvc_kernels import cpu
from streamsvc_kernels.cpu import or_empty, step
from streamsvc_kernels.cpu.numbers import Array, as_array
from streamsvc_kernels.ops import Linear


def compiled(runner: Runner) -> Steps:
    config, weights = runner.decoder.config, runner.decoder.weights
    layers = weights.layers

    def pair(linear: Linear) -> tuple[Array, Array]:
        return as_array(linear.weight), or_empty(linear.bias, weights.norm, config.layers)

    arrays = step.Step._make(
        [
            *map(as_array, (weights.embedding, layers.attention_norm)),
            *pair(layers.qkv),
            or_empty(layers.qk_norm, weights.norm, config.layers, 2),
            *pair(layers.output),
            as_array(layers.mlp_norm),
            *pair(layers.gate_up),
            *pair(layers.down),
            *map(as_array, (weights.norm, weights.head, runner.decoder.rotations)),
            np.array(config.windows),
            config.eps,
            *map(as_array, (runner.cache, runner.block_tables, runner.last_tokens, *runner.sampling)),
            *map(as_array, (runner.rows, runner.logits, runner.tokens)),
        ]
    )
    return runner.steps | {
        (size, part): partial(step.run, arrays, size, size if part == "whole" else 0, numba.get_num_threads())
        for size, part in runner.steps
        if size <= cpu.MAX_NUMBA_ROWS and part != "draw"
    }
