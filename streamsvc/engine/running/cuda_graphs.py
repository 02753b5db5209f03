"""Captures the decode steps of every batch bucket as CUDA graphs."""

import gc

import torch

from streamsvc.engine.running.tensor_runner import FixedSteps


def capture(steps: FixedSteps) -> FixedSteps:
    """Return functions that replay `steps`. The static buffers must hold padding alone."""
    replays: FixedSteps = {}
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    gc.disable()  # freeing a tensor in mid-capture would corrupt the graph
    try:
        for key in sorted(steps, reverse=True):  # the smaller graphs then fit in the largest one's memory
            with torch.cuda.stream(stream):
                steps[key]()  # compiles kernels and makes cuBLAS's workspace, which a capture can't
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                steps[key]()
            replays[key] = graph.replay
    finally:
        gc.enable()
    torch.cuda.synchronize()
    return replays
