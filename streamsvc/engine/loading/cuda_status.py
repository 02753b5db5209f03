"""Finds out whether torch can use a CUDA card, and why not, for `device.py`."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from streamsvc.protocol.errors import LoadError

_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"  # the start of the class of every GPU, even one with no display output


class CudaProblem(NamedTuple):
    reason: str
    has_card: bool


def find_problem() -> CudaProblem | None:
    """None if torch sees a card. Call this before anything else asks torch, which warns only once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if caught:  # a driver is there, but it is too old or failed to start
        return CudaProblem(_first_line(caught[0].message), has_card=True)
    if torch.version.cuda is None:
        reason = "it was built without CUDA"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        reason = f"CUDA_VISIBLE_DEVICES is {visible!r}, which names no card that has a driver"
    else:
        reason = "there is no NVIDIA driver, or the driver shows this process no card"
    return CudaProblem(reason, has_nvidia_card())


def check_card_computes() -> None:
    """torch also sees a card that it has no kernels for, or that another process has taken."""
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        problem = f"torch {torch.__version__} can't compute on the CUDA device ({_first_line(error)})"
        raise LoadError(f"{problem}; to do without it, pass --device cpu") from None


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """A sandbox may show only the driver's device files, and a card with no driver is only on the bus."""
    has_device_file = any(root.glob("dev/nvidia[0-9]*"))
    return has_device_file or any(map(_is_nvidia_card, root.glob("sys/bus/pci/devices/*")))


def _is_nvidia_card(pci_device: Path) -> bool:
    is_nvidia = (pci_device / "vendor").read_text().strip() == _NVIDIA_PCI_VENDOR
    return is_nvidia and (pci_device / "class").read_text().startswith(_DISPLAY_PCI_CLASS)


def _first_line(message: object) -> str:
    line, _, _ = str(message).partition("\n")
    line, _, _ = line.partition(" (Triggered internally")  # torch adds the place in its C++ source
    return line
