"""How each byte-level BPE tokenizer cuts text into words.

A GGUF only names its rule, in `tokenizer.ggml.pre`. A wrong rule gives wrong ids with no error, so there is
no default.
"""

from typing import NamedTuple


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn. Each match becomes a word, and so does each gap.
    nfc: bool = False  # text is first normalised to NFC
    ignore_merges: bool = False  # a word that is in the vocabulary becomes that token, whatever the merges


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_LETTERS = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt4(digits: str, letter_classes: str = r"\p{L}") -> str:
    letters = rf"{_BEFORE_LETTERS}[{letter_classes}]+"
    symbols = rf" ?[^\s{letter_classes}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, letters, digits, symbols, _WHITESPACE])


def _like_gpt4o(digits: str, word_ending: str) -> str:
    """It also cuts a word where lower case turns to upper."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    ends_in_lower = f"{_BEFORE_LETTERS}{upper}*{lower}+{word_ending}"
    starts_in_upper = f"{_BEFORE_LETTERS}{upper}+{lower}*{word_ending}"
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return "|".join([ends_in_lower, starts_in_upper, digits, symbols, _WHITESPACE])


_DEEPSEEK_V3 = (
    _UP_TO_THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Han and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE,
)
_DEEPSEEK_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN_SCRIPTS, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + "\u10d0-\u10ff]]+",  # letters that have case, but for small Georgian
    r"\s?[!-/:-~！-／：-～‘-‟" + "\u3000-\u3002]+",
    r"\s+\z",
    _DEEPSEEK_ASIAN_SCRIPTS,
    _DIGIT,
)

_RULES_BY_NAMES = {
    "gpt-2 phi-2 exaone4 jais trillion granite-docling": SplitRule((_GPT2,)),
    "mpt olmo": SplitRule((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell": SplitRule((_DIGIT, _GPT2)),
    "command-r": SplitRule((_DIGIT, _GPT2), nfc=True),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "dbrx chatglm-bpe": SplitRule((_like_gpt4(_UP_TO_THREE_DIGITS),)),
    # SmolLM3's files say smaug-bpe.
    "llama-bpe llama3 llama-v3 smaug-bpe lfm2 glm4 glm5": SplitRule(
        (_like_gpt4(_UP_TO_THREE_DIGITS),), ignore_merges=True
    ),
    "stablelm2 hunyuan": SplitRule((_like_gpt4(_DIGIT),)),
    "qwen2 deepseek-r1-qwen": SplitRule((_like_gpt4(_DIGIT),), nfc=True),
    "qwen35": SplitRule((_like_gpt4(_DIGIT, letter_classes=r"\p{L}\p{M}"),), nfc=True),
    "gpt-4o llama4": SplitRule((_like_gpt4o(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True),
    "minimax-m2": SplitRule((_like_gpt4o(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?"),), nfc=True),
    "tekken": SplitRule((_like_gpt4o(_DIGIT, word_ending=""),), ignore_merges=True),
    "deepseek-v3 hunyuan-dense": SplitRule(_DEEPSEEK_V3),
    "deepseek-coder": SplitRule(_DEEPSEEK_CODER),
    "deepseek-llm": SplitRule(_DEEPSEEK_LLM),
}
SPLIT_RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}
