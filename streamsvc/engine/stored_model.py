"""Where `startup.py` loads a model from: a folder of safetensors, or a GGUF file."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch

from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.loading.checkpoint import Checkpoint, SafetensorsCheckpoint, stored_bytes, weight_files
from streamsvc.engine.loading.config_file import USE_UPSTREAM, has_own_code, read_config_file
from streamsvc.engine.loading.device import DTYPES
from streamsvc.engine.loading.gguf_checkpoint import GgufCheckpoint, gguf_bytes
from streamsvc.engine.loading.gguf_config import read_gguf_config
from streamsvc.engine.loading.gguf_tensors import FLOAT_TYPES
from streamsvc.engine.loading.quantised_safetensors import QuantisedCheckpoint
from streamsvc.engine.models import parse_config
from streamsvc.engine.models.config import ModelConfig, NeedsFallback
from streamsvc.gguf.parts import GgufModel
from streamsvc.protocol.errors import LoadError


class StoredModel(ABC):
    """The constructor reads no weights. It raises `NeedsFallback` if only transformers can run the model."""

    config: ModelConfig
    is_quantised: bool

    @abstractmethod
    def files(self) -> list[Path]:
        """Those that hold the weights."""

    @abstractmethod
    def weight_bytes(self, dtype: torch.dtype | None = None) -> int:
        """The size of the weights as they are stored, or once those that are floats have this type."""

    @abstractmethod
    def open_checkpoint(self) -> Checkpoint: ...


def open_stored_model(path: Path, options: EngineOptions, device: torch.device) -> StoredModel:
    return _Folder(path, options) if path.is_dir() else _Gguf(path, device)


class _Folder(StoredModel):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        raw = read_config_file(folder, trust_remote_code=options.trust_remote_code)
        if has_own_code(raw) and options.trust_remote_code:
            raise NeedsFallback("the checkpoint brings its own code")
        self._folder = folder
        self.config = parse_config(raw)
        self.is_quantised = bool(self.config.quantization_config)

    def files(self) -> list[Path]:
        return weight_files(self._folder)

    def weight_bytes(self, dtype: torch.dtype | None = None) -> int:
        if dtype is None or self.is_quantised:
            return stored_bytes(self._folder)
        stored_dtype = DTYPES.get(self.config.stored_dtype, dtype)
        return stored_bytes(self._folder) * dtype.itemsize // stored_dtype.itemsize

    def open_checkpoint(self) -> Checkpoint:
        scheme = self.config.quantisation_scheme()
        return QuantisedCheckpoint(self._folder, scheme) if scheme else SafetensorsCheckpoint(self._folder)


class _Gguf(StoredModel):
    """The fallback can't read one, so what the fast path lacks is an error."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._model = GgufModel.open(path)
        file = self._model.header.file
        raw = read_gguf_config(self._model, device)
        try:
            self.config = parse_config(raw)
        except NeedsFallback as reason:
            raise LoadError(f"can't run {file}, since {reason}. {USE_UPSTREAM}") from None
        except LoadError as error:
            raise LoadError(f"the metadata in {file} makes no valid config: {error}") from None
        self.is_quantised = any(entry.type_id not in FLOAT_TYPES for entry in self._model.tensors.values())

    def files(self) -> list[Path]:
        return sorted({entry.file for entry in self._model.tensors.values()})

    def weight_bytes(self, dtype: torch.dtype | None = None) -> int:
        return gguf_bytes(self._model, dtype)

    def open_checkpoint(self) -> Checkpoint:
        return GgufCheckpoint(self._model)
