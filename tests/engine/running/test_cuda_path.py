"""What can be shown of the CUDA path without a card."""

import json
import os
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from loadtest.benchmarks.shapes import QUANTISATIONS, QWEN3, RandomCheckpoint
from streamsvc import LoadError
from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.loading.weights import WeightReader
from streamsvc.engine.models import build_model, parse_config
from streamsvc.engine.running.self_check import checked_runner
from streamsvc.engine.running.tensor_runner import TensorRunner, batch_buckets
from streamsvc_kernels import reference
from streamsvc_kernels.matrix import Layout
from tests.engine.checkpoints import load_model, tensor_runner, write_checkpoint

SHAPES = {
    "qwen3": QWEN3["0.6B"] | {"num_hidden_layers": 2},
    "smollm3": {
        "model_type": "smollm3",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
    },
}


def fake_steps(ops, shape, quantisation=None):
    """Fake tensors have no values, so a sync or a shape that depends on one raises."""
    cpu = torch.device("cpu")
    with FakeTensorMode():
        weights = WeightReader(RandomCheckpoint(cpu, quantisation), torch.bfloat16, cpu, Layout.ROWS)
        model = build_model(parse_config(shape), weights, max_len=32768)
        capacity = Capacity(max_running=256, pages=20_000, max_len=32768)
        runner = TensorRunner(model, ops, model.allocate_caches(capacity.pages), capacity)
        for key in product((1, 12, 256), ("whole", "forward", "sampling")):
            runner.steps[key]()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_captured_step_runs_on_fake_tensors(shape):
    pytest.importorskip("triton")
    from streamsvc_kernels import gpu
    from tests.kernels.gpu.launches import SHARED_MEMORY, recorded_launches

    with recorded_launches() as launches:
        fake_steps(gpu, SHAPES[shape])
    modules = {launch.kernel.fn.__module__.rpartition(".")[2] for launch in launches}
    assert modules == {"norm", "rope", "decode", "activation", "mask", "sampling"}
    assert all(launch.compile(90).metadata.shared <= SHARED_MEMORY[90] for launch in launches)


def test_the_captured_step_of_a_quantised_model_runs_on_fake_tensors():
    pytest.importorskip("triton")
    from streamsvc_kernels import gpu
    from tests.kernels.gpu.launches import recorded_launches

    with recorded_launches() as launches:
        fake_steps(gpu, SHAPES["qwen3"] | {"num_hidden_layers": 1}, QUANTISATIONS["Q4_K and Q6_K"])
    kernels = {launch.kernel.__name__ for launch in launches}
    assert kernels >= {"quantised_linear_kernel", "sum_splits_kernel", "dequantise_kernel"}


def test_fake_tensors_do_catch_a_sync():
    with pytest.raises(RuntimeError, match="local_scalar_dense"):
        fake_steps(reference, SHAPES["qwen3"])


def test_buckets():
    assert batch_buckets(1) == [1]
    assert batch_buckets(10) == [1, 2, 4, 8, 10]
    assert batch_buckets(100)[-5:] == [56, 64, 80, 96, 100]


@pytest.fixture(scope="module")
def good_runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checked")
    write_checkpoint(folder, "qwen3")
    return tensor_runner(load_model(folder, torch.bfloat16))


def runner_with(runner, **changes):
    """Another runner of the same model, with some of the reference operations replaced."""
    return tensor_runner(runner.model, SimpleNamespace(**vars(reference) | changes))


def test_the_self_check_passes_a_sound_runner(good_runner):
    reports = []
    assert checked_runner(lambda: good_runner, runner_with(good_runner), reports.append) is good_runner
    assert not reports


def attention_with_a_short_window(q, cache, sequences):
    return reference.attention(q, cache._replace(window=16), sequences)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"attention": attention_with_a_short_window}, "logits are off"),
        ({"silu_mul": lambda x: reference.silu_mul(x) * torch.nan}, "logits are off"),
        ({"sample": lambda logits, *_: logits.argmin(-1).int()}, "sampling drew"),
        ({"mask_logits": lambda *_: None}, "its mask forbids"),
        ({"silu_mul": None}, "TypeError"),
    ],
)
def test_a_failed_self_check_warns_and_falls_back(good_runner, fault, message):
    faulty_runner = runner_with(good_runner, **fault)
    reports = []
    assert checked_runner(lambda: faulty_runner, good_runner, reports.append) is good_runner
    (report,) = reports
    assert report.warning
    assert message in report.text


@pytest.mark.parametrize("fault", ["unwritable", "damaged"])
def test_a_bad_triton_cache_is_reported_and_done_without(good_runner, fault, tmp_path, monkeypatch):
    triton_cache = pytest.importorskip("triton.runtime.cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if fault == "unwritable":
        (tmp_path / "cache").write_text("a file where the folder should be")
    else:
        triton_cache.get_cache_manager("00").put("{", "kernel.json")

    def build_through_the_cache():
        cache = triton_cache.get_cache_manager("00")
        json.loads(Path(cache.get_file("kernel.json") or cache.put("{}", "kernel.json")).read_text())
        return good_runner

    reports = []
    assert checked_runner(build_through_the_cache, runner_with(good_runner), reports.append) is good_runner
    (report,) = reports
    assert report.warning and "Triton's cache can't be used" in report.text


def test_a_failure_that_is_not_the_caches_leaves_no_second_cache(good_runner, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "usual")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def build_without_a_compiler():
        raise RuntimeError("Failed to find C compiler")

    reports = []
    checked_runner(build_without_a_compiler, good_runner, reports.append)
    (report,) = reports
    assert report.text.startswith("SELF-CHECK FAILED: RuntimeError: Failed to find C compiler")
    assert (os.environ["TRITON_CACHE_DIR"], list(tmp_path.iterdir())) == ("usual", [])


def test_a_device_that_fails_the_reference_too_is_an_error(good_runner):
    broken = runner_with(good_runner, silu_mul=None)
    with pytest.raises(LoadError, match=r"failed its self-check.*TypeError"):
        checked_runner(lambda: broken, broken, print)
