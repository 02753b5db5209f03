"""Rebuilds a model's tokenizer from a GGUF's vocabulary, so that it gives the original's ids.

transformers' own conversion guesses at rules that it doesn't know, and misses some control tokens.
"""

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from streamsvc.gguf.header import GgufHeader
from streamsvc.gguf.split_rules import SPLIT_RULES
from streamsvc.gguf.tokens import Tokens
from streamsvc.protocol.errors import LoadError

_SPACE = "▁"  # SentencePiece's

# Phi-3's other added tokens swallow the whitespace after them. A GGUF doesn't record that.
_PHI3_KEEPS_WHITESPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")

_Merges = list[tuple[str, str]]


def build_tokenizer(header: GgufHeader, tokens: Tokens) -> Tokenizer:
    kind = header.require("tokenizer.ggml.model", str)
    match kind:
        case "gpt2":
            tokenizer = _byte_level(header, tokens)
        case "llama":
            tokenizer = _sentencepiece(header, tokens, _merges_by_score(header, tokens), pads_by_default=True)
        case "gemma4":
            tokenizer = _sentencepiece(header, tokens, _listed_merges(header, tokens), pads_by_default=False)
        case _:
            raise LoadError(f"{header.file} has a tokenizer of the kind {kind!r}, not gpt2, llama or gemma4")

    is_phi3 = kind == "llama" and header.get("general.architecture", str) in ("phi3", "phimoe")
    added = []
    for spelling, id in tokens.added.items():
        strips = is_phi3 and spelling not in _PHI3_KEEPS_WHITESPACE_AFTER
        added.append(AddedToken(spelling, special=tokens.is_special(id), normalized=False, rstrip=strips))
    tokenizer.add_tokens(added)  # they keep the ids that they have in the vocabulary
    return tokenizer


def _byte_level(header: GgufHeader, tokens: Tokens) -> Tokenizer:
    name = header.require("tokenizer.ggml.pre", str)
    if name not in SPLIT_RULES:
        raise LoadError(
            f"{header.file} names the pre-tokenizer {name!r}, which streamsvc doesn't have."
            " With --upstream, give the original model as MODEL instead."
        )
    rule = SPLIT_RULES[name]
    merges = _listed_merges(header, tokens)
    tokenizer = Tokenizer(models.BPE(tokens.ids, merges, ignore_merges=rule.ignore_merges))
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    header: GgufHeader, tokens: Tokens, merges: _Merges, *, pads_by_default: bool
) -> Tokenizer:
    """One that pads puts a space before each stretch of text between added tokens."""
    unknown = tokens.named().get("unk_token")
    tokenizer = Tokenizer(
        models.BPE(tokens.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    normalising: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    pads = header.get("tokenizer.ggml.add_space_prefix", bool)
    if pads is None:
        pads = pads_by_default
    if pads:
        normalising.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalising)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _listed_merges(header: GgufHeader, tokens: Tokens) -> _Merges:
    # Merges share the vocabulary's strings. Copies would take tens of megabytes.
    known = {spelling: spelling for spelling in tokens.spellings}
    merges = []
    for merge in header.read_array("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        if left not in known or right not in known or left + right not in known:  # `tokenizers` may panic
            raise LoadError(
                f"{header.file} merges {left!r} with {right!r}, but lacks one of the three tokens"
            )
        merges.append((known[left], known[right]))
    return merges


def _merges_by_score(header: GgufHeader, tokens: Tokens) -> _Merges:
    """SentencePiece lists no merges. It joins any two pieces that spell a token, the best score first."""
    scores = header.read_array("tokenizer.ggml.scores", float, int)
    if len(scores) < len(tokens.spellings):
        raise LoadError(f"{header.file} has {len(tokens.spellings)} tokens but {len(scores)} scores")
    pieces = {token: id for token, id in tokens.ids.items() if tokens.types[id] == TokenType.NORMAL}
    merges: _Merges = []
    for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]]):
        cuts = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        of_pieces = [(left, right) for left, right in cuts if left in pieces and right in pieces]
        # Two cuts of a token compete in a run such as "-----". This is the order of a tokenizer.json.
        merges += sorted(of_pieces, key=lambda merge: (pieces[merge[0]], pieces[merge[1]]))
    return merges
