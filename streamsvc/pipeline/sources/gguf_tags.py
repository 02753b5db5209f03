"""Chooses among a repository's GGUF files by a tag, such as the Q4_K_M in `owner/repo:Q4_K_M`."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from streamsvc.gguf.parts import is_gguf_name, part_names
from streamsvc.protocol.errors import LoadError

# Without a tag, the first of these that the repository has. The engine can run them all.
_PREFERRED_TAGS = "Q4_K_M Q8_0 Q5_K_M Q6_K Q4_K_S Q5_K_S Q4_0 MXFP4 BF16 F16"

# Vision towers, importance matrices and draft models lie beside the models.
_NOT_A_MODEL = re.compile(
    r"mmproj|(^|[-_.])imatrix\.gguf$|^(imatrix|mtp|eagle3|dflash|dspark|draft)[-_.]", re.IGNORECASE
)
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)\w*", re.IGNORECASE)


def has_only_ggufs(files: Collection[str]) -> bool:
    return bool(_models(files)) and not any(file.endswith(".safetensors") for file in files)


def choose_file(repository: str, files: Collection[str], tag: str) -> str:
    """The first part of the model with this tag. A tag may also be a file's name, or empty."""
    models = _models(files)
    if not models:
        raise LoadError(f"{repository} has no GGUF file of a model")
    for wanted in [tag] if tag else _PREFERRED_TAGS.split():
        if matching := [file for file in models if _has_tag(file, wanted)]:
            # A longer name is a variant, such as UD-Q4_K_M beside Q4_K_M.
            return min(matching, key=lambda file: len(_stem(file)))
    if not tag:
        return models[0]
    known = dict.fromkeys(map(_shown_tag, models))
    raise LoadError(f"{repository} has no GGUF with the tag {tag}; it has {', '.join(known)}")


def _models(files: Collection[str]) -> list[str]:
    first_parts = {part_names(file)[0] for file in files if is_gguf_name(file)}
    return sorted(file for file in first_parts if not _NOT_A_MODEL.search(PurePosixPath(file).name))


def _has_tag(file: str, tag: str) -> bool:
    """It must be whole, so that F16 is not found in BF16, nor Q4_K in Q4_K_M."""
    whole_tag = rf"(?<![a-z\d]){re.escape(part_names(tag)[0])}($|[-./])"
    return bool(re.search(whole_tag, file, re.IGNORECASE))


def _stem(file: str) -> str:
    return _ENDING.sub("", PurePosixPath(file).name)


def _shown_tag(file: str) -> str:
    types = [match[0] for match in _TYPE.finditer(file)]
    return types[-1] if types else _stem(file)
