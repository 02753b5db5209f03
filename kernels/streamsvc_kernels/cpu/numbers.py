"""Scalars for the Numba kernels, which compute in float32 whatever the tensors hold.

NumPy has no bfloat16 and Numba no float16, so both travel as their bits: uint16 stands for bfloat16
and int16 for float16.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]

# Sums may be reordered, so that they vectorise. Infinities must keep working: they mask logits.
_OPTIONS = {"cache": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
serial = numba.njit(**_OPTIONS)
inlined = numba.njit(forceinline=True, **_OPTIONS)
parallel = numba.njit(parallel=True, **_OPTIONS)

FLOAT, INT16, INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)
_STORAGE = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


def as_array(tensor: torch.Tensor) -> Array:
    """The tensor's own memory, in the type that the kernels know it by."""
    return tensor.view(_STORAGE.get(tensor.dtype, tensor.dtype)).numpy()


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """A stored element as float32."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if stored == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(args[0], INT32), INT32(16)), FLOAT)
        if stored == types.int16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), FLOAT)
        return args[0]

    return types.float32(stored), build


@intrinsic
def narrow(_: Any, _value: Any, array: Any) -> Any:
    """A float32 as an element of `array`, rounded to the nearest even."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if array.dtype == types.uint16:
            bits = builder.bitcast(args[0], INT32)
            odd = builder.and_(builder.lshr(bits, INT32(16)), INT32(1))
            rounded = builder.add(builder.add(bits, INT32(0x7FFF)), odd)
            return builder.trunc(builder.lshr(rounded, INT32(16)), INT16)
        if array.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), INT16)
        return args[0]

    return array.dtype(types.float32, array), build


@intrinsic
def is_bfloat16(_: Any, array: Any) -> Any:
    return types.boolean(array), lambda context, *_: context.get_constant(
        types.boolean, array.dtype == types.uint16
    )


@intrinsic
def from_bits(_: Any, _bits: Any) -> Any:
    return types.float32(types.int32), lambda _c, builder, _s, args: builder.bitcast(args[0], FLOAT)


@numba.njit(cache=True, fastmath={"contract"})
def exp(x: np.float32) -> Any:
    """`e ** x` to float32's precision, saturating at ±87. Unlike libm's, a loop over it vectorises."""
    x = min(max(x, np.float32(-87)), np.float32(87))
    twos = np.floor(x * np.float32(1.44269504) + np.float32(0.5))
    rest = x - twos * np.float32(0.693359375) + twos * np.float32(2.12194440e-4)  # ln 2 in two parts
    series = np.float32(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + np.float32(coefficient)
    return series * from_bits((np.int32(twos) + 127) << 23)


@intrinsic
def _maximum(_: Any, _a: Any, _b: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function = builder.module.declare_intrinsic(
            "llvm.maxnum", [FLOAT], ir.FunctionType(FLOAT, [FLOAT] * 2)
        )
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), build


@inlined
def largest(values: Array) -> Any:
    """Like `values.max()`, but it vectorises."""
    top = np.float32(-np.inf)
    for i in range(len(values)):
        top = _maximum(top, values[i])
    return top
