"""Parses the header of one GGUF file: its metadata, and its table of tensors.

The `gguf` package's reader takes seconds over a vocabulary, and keeps the file mapped. Here an array is only
located, and is read when someone asks for it.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from streamsvc.protocol.errors import LoadError

T = TypeVar("T")
Buffer = bytes | bytearray | mmap.mmap

MAX_HEADER_BYTES = 2**27  # the largest vocabularies take under 20 MB

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
_MAX_ENTRIES = 2**17  # of metadata, or of tensors
_MAX_STRINGS = 2**22  # in one array

# The types of a metadata value, by id. Numbers have their code in `struct`.
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_STRING_LENGTH = struct.Struct("<Q")


class HeaderCutOff(LoadError):
    """The header continues past the bytes at hand."""


class Array(NamedTuple):
    item_type: int
    length: int
    offset: int  # of its first item, in the file


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, as in torch
    type_id: int
    file: Path
    offset: int  # in the file


@dataclass(frozen=True)
class GgufHeader:
    file: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    size: int  # in bytes, without the padding that follows

    def get(self, key: str, kind: type[T]) -> T | None:
        """None if the file lacks the key. An integer may stand for a float."""
        value = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise LoadError(f"the key {key} in {self.file} has the wrong type: {type(value).__name__}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise LoadError(f"{self.file} lacks the key {key}")
        return value

    def read_array(self, key: str, *kinds: type[T]) -> list[T]:
        """The array's items, which must be of one of these kinds."""
        array = self.require(key, Array)
        with _mapped(self.file) as data:
            items = _Cursor(data, self.file, array.offset).items(array)
        if items and type(items[0]) not in kinds:
            raise LoadError(f"the key {key} in {self.file} has the wrong type: {type(items[0]).__name__}s")
        return items


def read_header(file: Path) -> GgufHeader:
    with _mapped(file) as data:
        return parse_header(data, file)


def parse_header(data: Buffer, file: Path) -> GgufHeader:
    """`data` is the start of the file."""
    if data[: len(_MAGIC)] != _MAGIC:
        raise LoadError(f"{file} is not a GGUF file: it starts with {bytes(data[:16])!r}")
    cursor = _Cursor(data, file, len(_MAGIC))
    version, tensor_count, key_count = cursor.numbers("IQQ")
    if version not in _VERSIONS:
        raise LoadError(f"{file} has GGUF version {version}; only little-endian versions 2 and 3 are read")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise cursor.damaged(f"it claims {key_count:,} keys and {tensor_count:,} tensors")

    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    entries = [cursor.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise cursor.damaged(f"general.alignment is {alignment!r}")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {}
    for entry in entries:
        if entry.name in tensors:
            raise cursor.damaged(f"it lists the tensor {entry.name} twice")
        if entry.offset % alignment:
            raise cursor.damaged(f"the tensor {entry.name} is not aligned")
        tensors[entry.name] = entry._replace(offset=data_start + entry.offset)
    return GgufHeader(file, metadata, tensors, cursor.position)


@contextmanager
def _mapped(file: Path) -> Iterator[Buffer]:
    try:
        if file.stat().st_size == 0:
            raise LoadError(f"{file} is empty")
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
    except OSError as error:
        raise LoadError(f"can't read {file}: {error.strerror}") from None


class _Cursor:
    """Reads a header's values in order. Every length is checked before it is used."""

    def __init__(self, data: Buffer, file: Path, position: int) -> None:
        self._data = data
        self._file = file
        self.position = position

    def damaged(self, problem: str) -> LoadError:
        return LoadError(f"the header of {self._file} is damaged: {problem}")

    def numbers(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{codes}")
        return layout.unpack_from(self._data, self._advance(layout.size))

    def string(self) -> str:
        (length,) = _STRING_LENGTH.unpack_from(self._data, self._advance(_STRING_LENGTH.size))
        start = self._advance(length)
        try:
            return self._data[start : start + length].decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the string at byte {start:,} is not UTF-8") from None

    def value(self) -> Any:
        (value_type,) = self.numbers("I")
        if value_type == _STRING:
            return self.string()
        if value_type == _ARRAY:
            return self._skip_array()
        (number,) = self.numbers(self._number_code(value_type))
        return number

    def items(self, array: Array) -> list[Any]:
        if array.item_type != _STRING:
            return list(self.numbers(f"{array.length}{self._number_code(array.item_type)}"))
        strings = []
        end = self.position
        try:
            for _ in range(array.length):  # `_skip_strings` has checked their lengths
                (length,) = _STRING_LENGTH.unpack_from(self._data, end)
                start = end + _STRING_LENGTH.size
                end = start + length
                strings.append(self._data[start:end].decode())
        except UnicodeDecodeError:
            raise self.damaged(f"the string at byte {start:,} is not UTF-8") from None
        return strings

    def tensor_entry(self) -> TensorEntry:
        """Its offset counts from the start of the tensors' data."""
        name = self.string()
        (dimensions,) = self.numbers("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self.damaged(f"the tensor {name[:80]!r} has {dimensions} dimensions")
        innermost_first = self.numbers(f"{dimensions}Q")
        type_id, offset = self.numbers("IQ")
        return TensorEntry(name, innermost_first[::-1], type_id, self._file, offset)

    def _skip_array(self) -> Array:
        item_type, length = self.numbers("IQ")
        array = Array(item_type, length, self.position)
        if item_type == _STRING:
            self._skip_strings(length)
        else:
            self._advance(length * struct.calcsize(f"<{self._number_code(item_type)}"))
        return array

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has up to a million, so the loop leaves its bounds checks to `struct`."""
        if count > _MAX_STRINGS:
            raise self.damaged(f"an array claims {count:,} strings")
        end = self.position
        try:
            for _ in range(count):
                (length,) = _STRING_LENGTH.unpack_from(self._data, end)
                end += _STRING_LENGTH.size + length
        except (struct.error, OverflowError):
            end += _STRING_LENGTH.size  # the length that could not be read, which `_advance` will refuse
        self._advance(end - self.position)

    def _number_code(self, value_type: int) -> str:
        if value_type not in _NUMBER_CODES:
            raise self.damaged(f"a value before byte {self.position:,} has the unknown type {value_type}")
        return _NUMBER_CODES[value_type]

    def _advance(self, size: int) -> int:
        """Move past this many bytes, and return where they start."""
        start = self.position
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"the value at byte {start:,} claims {size:,} bytes")
        if self.position > len(self._data):
            raise HeaderCutOff(f"{self._file} is cut off or damaged: it ends within its header")
        return start
