"""Choosing a card and dividing its memory. torch's CUDA functions are patched, so no card is used."""

import warnings
from unittest import mock

import pytest
import torch

from streamsvc import LoadError
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.loading import cuda_status
from streamsvc.engine.loading.cache_size import cache_bytes
from streamsvc.engine.loading.device import pick_device
from streamsvc.engine.startup import load_engine
from tests.engine.checkpoints import change_config, write_checkpoint

GIB = 2**30
OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture
def old_driver(monkeypatch):
    """As in torch, only the first call warns."""
    unsaid = [f"{OLD_DRIVER} (Triggered internally at CUDAFunctions.cpp:119.)"]

    def is_available():
        if unsaid:
            warnings.warn(unsaid.pop(), stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)


@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["fast", "fallback"])
def test_an_old_driver_is_given_once_as_the_reason_for_the_cpu(tmp_path, request, activation):
    write_checkpoint(tmp_path, "qwen3")
    change_config(tmp_path, hidden_act=activation)
    request.getfixturevalue("old_driver")
    reports = []
    load_engine(tmp_path, EngineOptions(), reports.append)
    (warning,) = [report.text for report in reports if report.warning]
    assert warning.startswith("Using the CPU") and warning.endswith(OLD_DRIVER)


def test_an_old_driver_is_the_reason_for_refusing_device_cuda(old_driver):
    with pytest.raises(LoadError, match=r"--device cuda.*driver on your system is too old"):
        pick_device(EngineOptions(device="cuda"), print)


def test_asking_for_the_cpu_gets_no_warning(old_driver):
    assert pick_device(EngineOptions(device="cpu"), report=pytest.fail).type == "cpu"


@pytest.mark.parametrize(
    ("cuda_version", "visible_devices", "reason"),
    [(None, None, "built without CUDA"), ("13.0", None, "no NVIDIA driver"), ("13.0", "7", "DEVICES is '7'")],
)
def test_a_card_that_torch_does_not_see_is_explained(monkeypatch, cuda_version, visible_devices, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(cuda_status, "has_nvidia_card", lambda: False)
    assert pick_device(EngineOptions(), report=pytest.fail).type == "cpu"

    monkeypatch.setattr(cuda_status, "has_nvidia_card", lambda: True)
    reports = []
    assert pick_device(EngineOptions(), reports.append).type == "cpu"
    (report,) = reports
    assert report.warning and reason in report.text


def test_a_card_that_torch_has_no_kernels_for_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    error = RuntimeError("CUDA error: no kernel image is available\nFor debugging consider more")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    with pytest.raises(LoadError, match=r"\(CUDA error: no kernel image is available\).*--device cpu"):
        pick_device(EngineOptions(), print)


@pytest.mark.parametrize(
    ("files", "has_card"),
    [
        ({"dev/nvidiactl": ""}, False),
        ({"dev/nvidia3": ""}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x060400\n"}, False),
        ({"sys/bus/pci/devices/a/vendor": "0x8086\n", "sys/bus/pci/devices/a/class": "0x030000\n"}, False),
    ],
)
def test_a_card_is_found_without_torch(tmp_path, files, has_card):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cuda_status.has_nvidia_card(tmp_path) == has_card


def test_a_given_cache_size_must_leave_the_working_memory_that_the_default_leaves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (24 * GIB, 40 * GIB))

    def size_for(given):
        sizes = {"window": 32768, "token_bytes": 2**17, "max_running": 256, "vocab_size": 100_000}
        return cache_bytes(EngineOptions(kv_cache_size=given), torch.device("cuda"), **sizes)

    largest = size_for(None)
    assert 19 * GIB < largest < 20 * GIB
    assert (size_for(GIB), size_for(largest)) == (GIB, largest)
    with pytest.raises(LoadError, match=f"--kv-cache-size.*Working memory.*leaves {largest:,}"):
        size_for(largest + 1)
