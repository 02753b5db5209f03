"""A model in one GGUF file, or split over `NAME-00001-of-00003.gguf` and its siblings.

Each part has a table of its own tensors. The first also has the model's metadata.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from streamsvc.gguf.header import GgufHeader, TensorEntry, read_header
from streamsvc.protocol.errors import LoadError

_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """The names of all the parts, in order, from that of any one."""
    part = _PART_NAME.fullmatch(name)
    if not part:
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def read_first_header(any_part: Path) -> GgufHeader:
    return _read_part(any_part.with_name(part_names(any_part.name)[0]), any_part)


@dataclass(frozen=True)
class GgufModel:
    header: GgufHeader  # the first part's
    tensors: dict[str, TensorEntry]  # of all parts

    @classmethod
    def open(cls, any_part: Path) -> Self:
        """This reads only headers, so it also works before the tensors are downloaded."""
        headers = [_read_part(any_part.with_name(name), any_part) for name in part_names(any_part.name)]
        tensors: dict[str, TensorEntry] = {}
        for index, header in enumerate(headers):
            _check_place(header, index, len(headers))
            if repeated := tensors.keys() & header.tensors.keys():
                raise LoadError(f"{header.file} has the tensor {min(repeated)}, as an earlier part does")
            tensors |= header.tensors

        first = headers[0]
        stated = first.get("split.tensors.count", int)
        if stated is not None and stated != len(tensors):
            raise LoadError(f"the parts of {first.file} have {len(tensors)} tensors, but it says {stated}")
        return cls(first, tensors)


def _read_part(part: Path, given_part: Path) -> GgufHeader:
    if part != given_part and not part.exists():
        raise LoadError(f"{given_part} is one part of a model, and the part {part.name} is missing")
    return read_header(part)


def _check_place(header: GgufHeader, index: int, count: int) -> None:
    stated_index = header.get("split.no", int) or 0
    stated_count = header.get("split.count", int) or 1
    if (stated_index, stated_count) != (index, count):
        raise LoadError(
            f"{header.file} is part {stated_index + 1} of {stated_count}, so its name must end in"
            f" -{stated_index + 1:05}-of-{stated_count:05}.gguf"
        )
