"""Decides from a config's `quantization_config` whether the fast path can read the checkpoint.

Each struct here lists the keys that change how weights are stored, with the values that we implement.
Other keys describe calibration, or the rounding of activations and caches, which we don't copy. Lists of
the modules to quantise or to ignore aren't needed either, since a module's tensors show how it is stored.
"""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from streamsvc_kernels.encoding import RUN

Format = Literal["awq", "gptq", "compressed-tensors", "mxfp4"]

_Count = Annotated[int, Meta(gt=0)]
_WHOLE_ROW = -1  # as a group size


class UnsupportedScheme(Exception):
    """The message names what the fast path lacks."""


class Scheme(NamedTuple):
    format: Format
    # The numbers of columns, and of rows, that share a scale somewhere in the checkpoint.
    group_columns: tuple[int, ...] = ()
    group_rows: tuple[int, ...] = ()
    # For GPTQ.
    symmetric: bool = False
    zeros_one_too_low: bool = False


class _Fp8(Struct):
    """FP8 checkpoints store their tensors as compressed-tensors does."""

    weight_block_size: tuple[_Count, _Count] | None = None
    fmt: Literal["e4m3"] = "e4m3"

    def scheme(self) -> Scheme:
        rows, columns = self.weight_block_size or (128, 128)
        return Scheme("compressed-tensors", (columns,), (rows,))


class _Mxfp4(Struct):
    def scheme(self) -> Scheme:
        return Scheme("mxfp4")


class _Awq(Struct):
    bits: Literal[4] = 4
    group_size: int = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    checkpoint_format: Literal["gemm", "GEMM"] = "gemm"
    zero_point: bool = True
    backend: str | None = None

    def scheme(self) -> Scheme:
        if not self.zero_point:
            raise UnsupportedScheme("it has no zero points")
        if self.backend == "llm-awq":
            raise UnsupportedScheme("it is packed for llm-awq")
        return Scheme("awq", (self.group_size,))


class _GptqOverride(Struct):
    """What differs for some modules."""

    bits: Literal[4, 8] | None = None
    group_size: int | None = None
    sym: bool | None = None


class _Gptq(Struct):
    bits: Literal[4, 8]
    group_size: int = 128
    sym: bool = False
    format: Literal["gptq", "gptq_v2"] = "gptq"
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None  # the older name, which wins
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, _GptqOverride | bool] | None = None
    is_marlin_format: bool = False
    rotation: None = None
    adapter: None = None

    def scheme(self) -> Scheme:
        if self.is_marlin_format:
            raise UnsupportedScheme("it is packed for Marlin")
        overrides = [value for value in (self.dynamic or {}).values() if isinstance(value, _GptqOverride)]
        other_sizes = [override.group_size for override in overrides if override.group_size]
        return Scheme(
            "gptq",
            (self.group_size, *other_sizes),
            symmetric=self.sym and all(override.sym is not False for override in overrides),
            zeros_one_too_low=(self.checkpoint_format or self.format) == "gptq",
        )


_CompressionFormat = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]


class _CompressedWeights(Struct):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[_Count, _Count] | None = None


class _CompressedGroup(Struct):
    weights: _CompressedWeights | None = None
    format: _CompressionFormat | None = None


class _Sparsity(Struct):
    format: Literal["dense"] = "dense"


class _CompressedTensors(Struct):
    format: _CompressionFormat
    config_groups: dict[str, _CompressedGroup]
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    def scheme(self) -> Scheme:
        if self.transform_config:
            raise UnsupportedScheme("it has a transform_config")
        weights = [group.weights for group in self.config_groups.values() if group.weights]
        if any(one.type == "float" and not one.symmetric for one in weights):
            raise UnsupportedScheme("its float weights have zero points")
        blocks = [one.block_structure for one in weights if one.block_structure]
        group_sizes = [one.group_size for one in weights if one.group_size]
        return Scheme(
            "compressed-tensors",
            group_columns=(*group_sizes, *(columns for _, columns in blocks)),
            group_rows=tuple(rows for rows, _ in blocks),
        )


_METHODS: dict[str, type[_Fp8 | _Mxfp4 | _Awq | _Gptq | _CompressedTensors]] = {  # by `quant_method`
    "fp8": _Fp8,
    "fbgemm_fp8": _Fp8,
    "mxfp4": _Mxfp4,
    "awq": _Awq,
    "gptq": _Gptq,
    "compressed-tensors": _CompressedTensors,
}


def parse_scheme(quantization_config: object) -> Scheme:
    """Raises `UnsupportedScheme`."""
    method = quantization_config.get("quant_method") if isinstance(quantization_config, dict) else None
    if str(method) not in _METHODS:
        raise UnsupportedScheme(
            f"streamsvc's own code doesn't implement quantization_config.quant_method = {str(method)[:80]}"
        )
    try:
        scheme = msgspec.convert(quantization_config, _METHODS[str(method)]).scheme()
        group_columns = tuple(size for size in scheme.group_columns if size != _WHOLE_ROW)
        for size in group_columns:
            if size <= 0 or size % RUN:
                raise UnsupportedScheme(f"its group size, {size}, is not a positive multiple of {RUN}")
    except (msgspec.ValidationError, UnsupportedScheme) as reason:
        raise UnsupportedScheme(
            f"streamsvc's own code doesn't implement this quantization_config for {method}: {reason}"
        ) from None
    return scheme._replace(group_columns=group_columns)
