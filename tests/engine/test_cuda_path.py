"""What can be shown of the CUDA path without a card."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from loadtest.shapes import QWEN3
from streamsvc import LoadError
from streamsvc.engine.loading.weights import empty_weights
from streamsvc.engine.models.config import parse_config
from streamsvc.engine.models.llama import Decoder
from streamsvc.engine.running.runner import Runner, batch_buckets
from streamsvc.engine.startup import checked_runner
from streamsvc_kernels import reference
from tests.engine.checkpoints import load_runner, write_checkpoint


def fake_steps(ops, config):
    """Fake tensors have no values, so a sync or a shape that depends on one raises."""
    with FakeTensorMode():
        decoder = Decoder(config, empty_weights(config, torch.bfloat16, torch.device("cpu")), ops, 40960)
        runner = Runner(decoder, decoder.empty_cache(20_000), seats=256)
        for key in product((1, 12, 256), ("whole", "forward", "draw")):
            runner.steps[key]()


def test_the_captured_step_runs_on_fake_tensors():
    pytest.importorskip("triton")
    from streamsvc_kernels import gpu
    from tests.gpu.launches import SHARED_MEMORY, recorded_launches

    with recorded_launches() as launches:
        fake_steps(gpu, parse_config(QWEN3["0.6B"] | {"num_hidden_layers": 2}))
    modules = {launch.kernel.fn.__module__.rpartition(".")[2] for launch in launches}
    assert modules == {"norm", "rope", "decode", "activation", "mask", "sampling"}
    assert all(launch.compile(90).metadata.shared <= SHARED_MEMORY[90] for launch in launches)


def test_fake_tensors_do_catch_a_sync():
    with pytest.raises(RuntimeError, match="local_scalar_dense"):
        fake_steps(reference, parse_config(QWEN3["0.6B"]))


def test_buckets():
    assert batch_buckets(1) == [1]
    assert batch_buckets(10) == [1, 2, 4, 8, 10]
    assert batch_buckets(100)[-5:] == [56, 64, 80, 96, 100]


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checked")
    write_checkpoint(folder, "qwen3")
    return load_runner(folder, dtype="bfloat16")


def runner_with(fast, **changes):
    decoder, ops = fast.decoder, SimpleNamespace(**vars(reference) | changes)
    return Runner(Decoder(decoder.config, decoder.weights, ops, decoder.max_len), fast.cache, fast.seats)


def test_the_self_check_passes_a_sound_runner(fast):
    reports = []
    assert checked_runner(lambda: fast, runner_with(fast), reports.append) is fast
    assert not reports


def short_sighted(q, keys, values, tables, lengths, window, out):
    reference.decode_attention(q, keys, values, tables, lengths, 16, out)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"decode_attention": short_sighted}, "logits are off"),
        ({"silu_mul": lambda x: reference.silu_mul(x) * torch.nan}, "logits are off"),
        ({"sample": lambda logits, *_: logits.argmin(-1).int()}, "sampling drew"),
        ({"mask_logits": lambda *_: None}, "its mask forbids"),
        ({"silu_mul": None}, "TypeError"),
    ],
)
def test_a_failed_self_check_is_loud_and_falls_back(fast, fault, message):
    plain, reports = runner_with(fast), []
    assert checked_runner(lambda: runner_with(fast, **fault), plain, reports.append) is plain
    assert [(report.warning, message in report.text) for report in reports] == [(True, True)]


def test_a_device_that_fails_the_reference_too_is_an_error(fast):
    broken = runner_with(fast, silu_mul=None)
    with pytest.raises(LoadError, match=r"failed its self-check.*TypeError"):
        checked_runner(lambda: broken, broken, print)
