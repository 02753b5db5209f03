"""Loads a checkpoint through transformers, and refuses what that would pass over in silence."""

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
from streamsvc.engine.loading.config_file import USE_UPSTREAM, has_own_code, read_config_file
from streamsvc.engine.loading.progress import Report
from streamsvc.protocol.errors import LoadError

# transformers computes on these with kernels that it fetches from the hub, or else widens them on loading.
_WIDENED = ("fp8", "mxfp4")

_AUTO_CLASSES = {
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
    def __init__(self, folder: Path, *, trust_remote_code: bool) -> None:
        self._folder, self._trusted = folder, trust_remote_code
        self._name = "this checkpoint"
        transformers.logging.disable_progress_bar()
        if not trust_remote_code:
            os.environ["USE_HUB_KERNELS"] = "NO"  # they are remote code too
        with self.refusing():
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            self.text_config = self.config.get_text_config(decoder=True)
            self._quantization: dict[str, Any] = dict(self._option("quantization_config") or {})
        if not trust_remote_code:  # a config can name a repository of kernels in these
            self.config._attn_implementation = self.config._experts_implementation = None
        self._method = self._quantization.get("quant_method")
        if self._quantization:
            self._name = f"this checkpoint, which is quantised with {self._method or 'an unnamed method'}"
            # transformers would read the packed weights of an unknown method as plain ones.
            if self._method not in [*AUTO_QUANTIZER_MAPPING, "bitsandbytes"]:
                raise self.refusal("it doesn't know the method")

    @property
    def dtype(self) -> str:
        return str(self._option("dtype") or ("bfloat16" if self._method else "float32")).removeprefix(
            "torch."
        )

    def load(self, device: torch.device, dtype: torch.dtype, report: Report) -> torch.nn.Module:
        if self._method in _WIDENED and not (self._trusted and device.type == "cuda"):
            self.config.quantization_config = self._quantization | {"dequantize": True}
            hint = " --trust-remote-code lets transformers fetch kernels for them." * (device.type == "cuda")
            report(Progress(f"The {self._method} weights are dequantised, and take more memory.{hint}"))
        placed = is_accelerate_available()  # without it, the weights go by way of the host's memory
        with self.refusing():
            model, found = self._auto_class().from_pretrained(
                self._folder,
                config=self.config,
                dtype=dtype,
                device_map=device if placed else None,
                trust_remote_code=self._trusted,
                use_safetensors=True,  # a pickle is code
                ignore_mismatched_sizes=True,  # they are refused below, by name
                output_loading_info=True,
            )
            loaded: torch.nn.Module = model if placed else model.to(device)
        # transformers fills the first two kinds with random numbers.
        if missing := found["missing_keys"]:
            raise self.refusal(f"it lacks the tensor {min(missing)}", upstream=bool(self._method))
        if mismatched := found["mismatched_keys"]:
            name, stored, implied = min(mismatched)
            reason = f"{name} has the shape {list(stored)}; the config implies {list(implied)}"
            raise self.refusal(reason, upstream=bool(self._method))
        if unused := found["unexpected_keys"]:
            if self._method and (scales := [name for name in unused if "scale" in name]):
                raise self.refusal(f"it would ignore the tensor {min(scales)}")
            report(
                Progress(f"{len(unused)} of the checkpoint's tensors are unused, such as {min(unused)}", True)
            )
        return loaded.eval().requires_grad_(False)

    def refusal(self, reason: str, *, upstream: bool = True) -> LoadError:
        advice = f" {USE_UPSTREAM}" if upstream else ""
        return LoadError(f"transformers can't run {self._name}: {reason.rstrip('.')}.{advice}")

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except (LoadError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # transformers has no one type for what it can't load or run
            if not self._trusted and "trust_remote_code" in str(error):
                raise LoadError("to run the checkpoint's own code, pass --trust-remote-code") from None
            reason = textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder="…")
            raise self.refusal(reason) from None

    def _option(self, name: str) -> Any:
        return getattr(self.config, name, None) or getattr(self.text_config, name, None)

    def _auto_class(self) -> Any:
        """Some multimodal models have no class for their text side. The whole model takes text alone too."""
        own = [
            auto for auto in _AUTO_CLASSES if auto.__name__ in (getattr(self.config, "auto_map", None) or ())
        ]
        known = [auto for auto, configs in _AUTO_CLASSES.items() if type(self.config) in configs]
        if not own and not known:
            raise LoadError(f"model_type {self.config.model_type!r} is not a causal language model")
        return (own + known if self._trusted else known + own)[0]
