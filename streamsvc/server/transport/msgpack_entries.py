"""Counts the entries of the arrays and maps in a MessagePack message, without building any of them.

A message is a flat series of items. An item's first byte gives its type, and an array or a map is only a
header that says how many entries follow.
"""

# By first byte: how many bytes hold the number of entries.
_CONTAINERS = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}
# By first byte, for strings, binary data and extensions: how many bytes hold the payload's length.
_VARIABLE_LENGTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
# By first byte: how many other bytes the item has. Any item that is not listed has none.
_FIXED_LENGTHS = {
    **{0xA0 + length: length for length in range(32)},  # short strings
    **dict.fromkeys((0xC7, 0xC8, 0xC9), 1),  # an extension's type
    **{0xCA: 4, 0xCB: 8},  # floats
    **{0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8, 0xD0: 1, 0xD1: 2, 0xD2: 4, 0xD3: 8},  # integers
    **{0xD4: 2, 0xD5: 3, 0xD6: 5, 0xD7: 9, 0xD8: 17},  # short extensions
}


def count_entries(data: bytes, stop_after: int) -> tuple[int, int]:
    """How many entries there are, and how many of those are in maps.

    Counting stops once it passes `stop_after`. A malformed message is left for the decoder to refuse.
    """
    entries = 0
    keys = 0
    items_left = 1  # before the message's one value is whole
    position = 0
    while items_left and position < len(data) and entries <= stop_after:
        first = data[position]
        position += 1
        items_left -= 1
        if 0x80 <= first <= 0x9F or first in _CONTAINERS:
            width = _CONTAINERS.get(first, 0)
            count = int.from_bytes(data[position : position + width]) if width else first & 0x0F
            is_map = first < 0x90 or first >= 0xDE
            position += width
            entries += count
            keys += count if is_map else 0
            items_left += 2 * count if is_map else count
        else:
            if width := _VARIABLE_LENGTHS.get(first, 0):
                position += width + int.from_bytes(data[position : position + width])
            position += _FIXED_LENGTHS.get(first, 0)
    return entries, keys
