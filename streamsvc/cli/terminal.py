"""Styles text for a terminal, and escapes control characters so that a model or a user can't steer it."""

import os
import sys
from typing import Literal

Style = Literal["plain", "control", "label", "reasoning", "call"]

_ANSI_CODES = {"control": "1;35", "label": "1", "reasoning": "2;3", "call": "36"}
_ESCAPED_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def styled(text: str, style: Style) -> str:
    text = text.translate(_ESCAPED_CONTROLS)
    if style == "plain" or not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m"
