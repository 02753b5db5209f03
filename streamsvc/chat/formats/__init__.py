"""The output formats. Detection tries them in this order, so the more particular come first."""

from streamsvc.chat.formats import deepseek, gemma4, glm, harmony, llama3, qwen3, qwen3_xml
from streamsvc.chat.formats.interface import Format
from streamsvc.chat.markers import THINK, THINK_END

FORMATS = {
    format.name: format
    for format in (
        harmony.FORMAT,
        gemma4.FORMAT,
        glm.FORMAT,
        deepseek.FORMAT,
        qwen3.FORMAT,
        qwen3.HERMES,
        qwen3_xml.FORMAT,
        llama3.FORMAT,
        Format("think", (THINK, THINK_END), reasoning_padding=qwen3.PADDING),
        Format("plain"),
    )
}
