"""Which tokens a step reports as the likeliest, and in what order."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from streamsvc.engine.running.logprobs import StepLogprobs
from tests.engine.checkpoints import DEVICE


def likeliest(logits, top_counts):
    sampled_tokens = torch.zeros(len(logits), dtype=torch.int32, device=DEVICE)
    by_row = StepLogprobs(logits.to(DEVICE), top_counts).download(sampled_tokens)()
    return {row: [id for id, _ in top] for row, (_, *top) in by_row.items()}


@pytest.mark.parametrize("vocab_size", [30, 5003])
@pytest.mark.parametrize("count", [0, 1, 3, 20])
def test_ties_go_to_the_lowest_id_whatever_a_neighbour_asks_for(vocab_size, count):
    logits = torch.randint(-3, 4, (2, vocab_size), generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = logits[0].sort(descending=True, stable=True).indices[:count].tolist()
    assert likeliest(logits, {0: count}) == {0: expected}
    for neighbours_count in (0, 2, 7, 20):
        assert likeliest(logits, {0: count, 1: neighbours_count})[0] == expected


def test_certain_and_impossible_tokens_keep_their_order():
    logits = torch.tensor([[-torch.inf, -200.0, 50.0, -torch.inf, -199.999]])
    assert likeliest(logits, {0: 20}) == {0: [2, 4, 1, 0, 3]}


def test_nothing_waits_for_the_device_until_the_logprobs_are_read():
    with FakeTensorMode():  # fake tensors have no values, so a sync raises
        StepLogprobs(torch.empty(4, 100), {0: 2, 3: 20}).download(torch.zeros(4, dtype=torch.int32))
