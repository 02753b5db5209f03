"""Loads a checkpoint through transformers, for `startup.py`.

transformers loads some broken checkpoints without complaint, such as one that lacks a tensor. Those are
refused here. Whatever transformers itself raises becomes a `LoadError`.
"""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.import_utils import is_accelerate_available

from streamsvc.backends.local.messages import Progress
from streamsvc.engine.loading.checkpoint import check_weight_files
from streamsvc.engine.loading.config_file import USE_UPSTREAM, has_own_code, read_config_file
from streamsvc.engine.loading.progress import Report
from streamsvc.protocol.errors import LoadError

# To compute on weights of these methods, transformers needs kernels that it fetches from the hub. Without
# those, the weights are dequantised on loading.
_METHODS_NEEDING_HUB_KERNELS = ("fp8", "mxfp4")

# Some multimodal models have no class for their text side. Their whole model takes text alone too.
_CONFIGS_BY_AUTO_CLASS = {
    AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
}


def check_known_to_transformers(folder: Path, *, trust_remote_code: bool) -> None:
    raw = read_config_file(folder, trust_remote_code=trust_remote_code)
    if raw["model_type"] in transformers.CONFIG_MAPPING or (has_own_code(raw) and trust_remote_code):
        return
    unknown = f"transformers doesn't know model_type {raw['model_type']!r}"
    if has_own_code(raw):
        raise LoadError(f"{unknown}. To run the checkpoint's own code, pass --trust-remote-code.")
    raise LoadError(f"{unknown}, so it can't run here. {USE_UPSTREAM}")


class TransformersLoader:
    """The constructor reads the config, and `load` reads the weights."""

    def __init__(self, folder: Path, *, trust_remote_code: bool) -> None:
        self._folder = folder
        self._trust_remote_code = trust_remote_code
        self._description = "this checkpoint"  # for error messages
        transformers.logging.disable_progress_bar()
        if not trust_remote_code:
            os.environ["USE_HUB_KERNELS"] = "NO"  # kernels from the hub are remote code too
        with self.as_load_errors():
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            self.text_config = self.config.get_text_config(decoder=True)
            self._quantization: dict[str, Any] = dict(self._config_value("quantization_config") or {})
        if not trust_remote_code:  # in these two, a config could name a repository of kernels
            self.config._attn_implementation = None
            self.config._experts_implementation = None

        self._quant_method = self._quantization.get("quant_method")
        if self._quantization:
            self._description += f", which is quantised with {self._quant_method or 'an unnamed method'}"
            # transformers would read the packed weights of an unknown method as plain ones.
            if self._quant_method not in [*AUTO_QUANTIZER_MAPPING, "bitsandbytes"]:
                raise self.load_error("it doesn't know the method")

    @property
    def is_quantised(self) -> bool:
        return bool(self._quant_method)

    @property
    def stored_dtype(self) -> str:
        default = "bfloat16" if self._quant_method else "float32"
        return str(self._config_value("dtype") or default).removeprefix("torch.")

    def load(self, device: torch.device, dtype: torch.dtype, report: Report) -> torch.nn.Module:
        check_weight_files(self._folder)  # transformers wouldn't say which file it can't read
        self._dequantise_if_needed(device, report)
        # Without accelerate, the weights are loaded into the host's memory and moved from there.
        loads_onto_device = is_accelerate_available()
        with self.as_load_errors():
            module, loading_info = self._pick_auto_class().from_pretrained(
                self._folder,
                config=self.config,
                dtype=dtype,
                device_map=device if loads_onto_device else None,
                trust_remote_code=self._trust_remote_code,
                use_safetensors=True,  # loading a pickle can run code
                ignore_mismatched_sizes=True,  # `_check_tensors` refuses them, with the tensor's name
                output_loading_info=True,
            )
            if not loads_onto_device:
                module = module.to(device)
        self._check_tensors(loading_info, report)
        loaded: torch.nn.Module = module.eval().requires_grad_(False)
        return loaded

    def load_error(self, reason: str, *, suggest_upstream: bool = True) -> LoadError:
        advice = f" {USE_UPSTREAM}" if suggest_upstream else ""
        return LoadError(f"transformers can't run {self._description}: {reason.rstrip('.')}.{advice}")

    @contextmanager
    def as_load_errors(self) -> Iterator[None]:
        """Turn the block's exceptions into `LoadError`. transformers has no one type for its failures."""
        try:
            yield
        except (LoadError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not self._trust_remote_code and "trust_remote_code" in str(error):
                raise LoadError("to run the checkpoint's own code, pass --trust-remote-code") from None
            reason = textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder="…")
            raise self.load_error(reason) from None

    def _config_value(self, name: str) -> Any:
        return getattr(self.config, name, None) or getattr(self.text_config, name, None)

    def _dequantise_if_needed(self, device: torch.device, report: Report) -> None:
        can_use_hub_kernels = self._trust_remote_code and device.type == "cuda"
        if self._quant_method not in _METHODS_NEEDING_HUB_KERNELS or can_use_hub_kernels:
            return
        self.config.quantization_config = self._quantization | {"dequantize": True}
        text = f"The {self._quant_method} weights are dequantised, and take more memory."
        if device.type == "cuda":
            text += " --trust-remote-code lets transformers fetch kernels for them."
        report(Progress(text))

    def _pick_auto_class(self) -> Any:
        auto_map = getattr(self.config, "auto_map", None) or ()
        with_remote_code = [auto for auto in _CONFIGS_BY_AUTO_CLASS if auto.__name__ in auto_map]
        built_in = [auto for auto, configs in _CONFIGS_BY_AUTO_CLASS.items() if type(self.config) in configs]
        candidates = with_remote_code + built_in if self._trust_remote_code else built_in + with_remote_code
        if not candidates:
            raise LoadError(f"model_type {self.config.model_type!r} is not a causal language model")
        return candidates[0]

    def _check_tensors(self, loading_info: dict[str, Any], report: Report) -> None:
        """Refuse a missing or misshapen tensor, which transformers has filled with random numbers."""
        is_quantised = self.is_quantised
        if missing := loading_info["missing_keys"]:
            raise self.load_error(f"it lacks the tensor {min(missing)}", suggest_upstream=is_quantised)
        if mismatched := loading_info["mismatched_keys"]:
            name, stored_shape, implied_shape = min(mismatched)
            reason = f"{name} has the shape {list(stored_shape)}; the config implies {list(implied_shape)}"
            raise self.load_error(reason, suggest_upstream=is_quantised)
        if unused := loading_info["unexpected_keys"]:
            unused_scales = [name for name in unused if "scale" in name]
            if is_quantised and unused_scales:
                raise self.load_error(f"it would ignore the tensor {min(unused_scales)}")
            text = f"{len(unused)} of the checkpoint's tensors are unused, such as {min(unused)}"
            report(Progress(text, warning=True))
