"""Run `cases.py` in a process of its own: Triton reads TRITON_INTERPRET once, when kernels are defined."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize(
    "interpret", [pytest.param("1", id="interpreter"), pytest.param("0", id="cuda", marks=needs_card)]
)
def test_kernels_agree_with_the_reference(interpret):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("cases.py")],
        env=os.environ | {"TRITON_INTERPRET": interpret},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
