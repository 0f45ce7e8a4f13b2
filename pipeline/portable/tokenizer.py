"""A text encoder's tokens from its tokenizer.json, without the library `tokenizers`.

It has the steps that the encoders of BERT's kin, CLIP and SigLIP use. Each is a function from its
settings in that file, and a step of any other type raises NotImplementedError.
"""

import base64
import math
import re
import string
import struct
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from itertools import groupby, pairwise
from typing import Any

Step = dict[str, Any]
CHINESE = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# A byte that is not printable is written as a letter from 256 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LETTERS = {b: 256 + n for n, b in enumerate(b for b in range(256) if b not in PRINTABLE)}
# How far below its rarest piece a unigram model scores an unknown character.
UNKNOWN_PENALTY = 10.0


class Tokenizer:
    def __init__(
        self,
        saved: dict[str, Any],
        lower_case: bool,
        first: list[int],
        last: list[int],
        most_tokens: int,
        padding: int | None,
    ) -> None:
        """`first` and `last` enclose every text. Any `padding` fills it up to `most_tokens`."""
        self._lower_case, self._first, self._last = lower_case, first, last
        self._most_tokens, self._padding = most_tokens, padding
        self._normalisers = _steps(saved["normalizer"], "normalizers")
        self._splitters = _steps(saved["pre_tokenizer"], "pretokenizers")
        if (kind := saved["model"]["type"]) not in MODELS:
            raise NotImplementedError(f"the model {kind}")
        self._word_tokens = MODELS[kind](saved["model"])
        added = saved["added_tokens"]
        self._raw = {token["content"]: token for token in added if not token["normalized"]}
        self._normal = {self._normalised(t["content"]): t for t in added if t["normalized"]}

    def tokens_of(self, text: str) -> list[int]:
        def of_raw(part: str) -> list[int]:
            return _around_added(self._normalised(part), self._normal, self._of_normalised)

        tokens = _around_added(text.lower() if self._lower_case else text, self._raw, of_raw)
        room = self._most_tokens - len(self._first) - len(self._last)
        padding = [] if self._padding is None else [self._padding] * (room - len(tokens))
        return [*self._first, *tokens[:room], *self._last, *padding]

    def _normalised(self, text: str) -> str:
        return reduce(_normalise, self._normalisers, text)

    def _of_normalised(self, text: str) -> list[int]:
        words = [text]
        for step in self._splitters:
            words = [part for word in words for part in _split(word, step) if part]
        return [token for word in words for token in self._word_tokens(word)]


def _steps(step: Step | None, inner: str) -> list[Step]:
    if step and step["type"] == "Sequence":
        return [one for part in step[inner] for one in _steps(part, inner)]
    return [step] if step else []


def _around_added(text: str, added: dict[str, Step], rest: Callable[[str], list[int]]) -> list[int]:
    """The tokens of a text in which added ones, such as `[SEP]`, may be written out."""
    found = [(text.find(name), -len(name), name) for name in added if name and name in text]
    if not found:
        return rest(text) if text else []
    before, name, after = text.partition(min(found)[2])
    before = before.rstrip() if added[name]["lstrip"] else before
    after = after.lstrip() if added[name]["rstrip"] else after
    return [
        *(rest(before) if before else []),
        added[name]["id"],
        *_around_added(after, added, rest),
    ]


def _normalise(text: str, step: Step) -> str:
    match kind := step["type"]:
        case "NFC" | "NFD" | "NFKC" | "NFKD":
            return unicodedata.normalize(kind, text)
        case "Lowercase":
            return _lower(text)
        case "StripAccents":
            return _regex(r"\p{M}").sub("", text)
        case "Strip":
            text = text.lstrip() if step["strip_left"] else text
            return text.rstrip() if step["strip_right"] else text
        case "Replace":
            return _pattern(step).sub(lambda _: step["content"], text)
        case "BertNormalizer":
            return _as_bert(text, step)
        case "Precompiled":
            return _as_sentencepiece(text, step["precompiled_charsmap"])
    raise NotImplementedError(f"the normalizer {kind}")


def _lower(text: str) -> str:
    # Letter by letter, so that a Greek word's last sigma is like the others.
    return "".join(letter.lower() for letter in text)


def _as_bert(text: str, step: Step) -> str:
    if step["clean_text"]:
        unseen = r"[\p{Cc}\p{Cf}\p{Co}\ufffd]"
        text = re.sub(r"\s", " ", _regex(rf"(?![\t\n\r]){unseen}").sub("", text))
    if step["handle_chinese_chars"]:
        text = CHINESE.sub(r" \g<0> ", text)
    if step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]:
        text = _regex(r"\p{Mn}").sub("", unicodedata.normalize("NFD", text))
    return _lower(text) if step["lowercase"] else text


def _as_sentencepiece(text: str, table: str) -> str:
    """The text with each character replaced as the table says, with its accents if it has few."""
    parts = []
    for cluster in _regex(r"(?s).\p{M}*").findall(text):
        whole = _replacement(cluster, table) if len(cluster.encode()) < 6 else None
        for old in [cluster] if whole is not None else cluster:
            parts.append(old if (new := _replacement(old, table)) is None else new)
    return "".join(parts)


def _replacement(text: str, table: str) -> str | None:
    """The entry for the text's shortest beginning that has one, in a trie of darts-clone."""
    units, replacements = _trie(table)

    def offset(unit: int) -> int:
        return (unit >> 10) << ((unit & 512) >> 6)

    place = offset(units[0])
    for byte in text.encode():
        unit = units[place := place ^ byte]
        if not byte or unit & 0x800000FF != byte:
            break
        place ^= offset(unit)
        if unit & 256:
            start = units[place] & 0x7FFFFFFF
            return replacements[start : replacements.index(0, start)].decode()
    return None


@cache
def _trie(table: str) -> tuple[Sequence[int], bytes]:
    content = base64.b64decode(table)
    (size,) = struct.unpack_from("<I", content)
    return struct.unpack_from(f"<{size // 4}I", content, 4), content[4 + size :]


def _split(text: str, step: Step) -> list[str]:
    match kind := step["type"]:
        case "WhitespaceSplit":
            return text.split()
        case "BertPreTokenizer":
            marks = rf"\p{{P}}{re.escape(string.punctuation)}"
            return _regex(rf"[{marks}]|[^\s{marks}]+").findall(text)
        case "Metaspace":
            text = text.replace(" ", mark := step["replacement"])
            is_prefixed = text.startswith(mark) or step["prepend_scheme"] == "never"
            text = text if is_prefixed else mark + text
            return re.split(f"(?={re.escape(mark)})", text) if step["split"] else [text]
        case "ByteLevel":
            text = f" {text}" if step["add_prefix_space"] and text[0] != " " else text
            words = _regex(GPT2_WORDS).findall(text) if step["use_regex"] else [text]
            return [word.encode().decode("latin-1").translate(BYTE_LETTERS) for word in words]
        case "Split":
            return _split_at(text, step)
    raise NotImplementedError(f"the pre-tokenizer {kind}")


def _split_at(text: str, step: Step) -> list[str]:
    found = list(_pattern(step).finditer(text))
    match step["behavior"], step["invert"]:
        case "Removed", True:
            return [one[0] for one in found]
        case "MergedWithPrevious", False:
            cuts = [0, *(one.end() for one in found), len(text)]
            return [text[start:end] for start, end in pairwise(cuts)]
    raise NotImplementedError(f"the pre-tokenizer Split with the behavior {step['behavior']}")


def _pattern(step: Step) -> re.Pattern[str]:
    return _regex(step["pattern"].get("Regex") or re.escape(step["pattern"]["String"]))


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    r"""The pattern, with Unicode's categories such as `\p{L}` written out, as `re` lacks them."""
    is_in_set, parts = False, []
    for part in re.findall(r"\\p\{\w+\}|\\.|.", pattern, re.DOTALL):
        is_in_set = {"[": True, "]": False}.get(part, is_in_set)
        if part.startswith(r"\p{"):
            part = "".join(span for name, span in _categories() if name.startswith(part[3:-1]))
            part = part if is_in_set else f"[{part}]"
        parts.append(part)
    return re.compile("".join(parts))


@cache
def _categories() -> list[tuple[str, str]]:
    """Each run of characters of one category, as a range of a regular expression."""
    runs = groupby(map(chr, range(sys.maxunicode + 1)), unicodedata.category)
    spans = ((name, "".join(run)) for name, run in runs)
    return [(name, f"{re.escape(run[0])}-{re.escape(run[-1])}") for name, run in spans]


def _word_piece(model: Step) -> Callable[[str], list[int]]:
    vocabulary, unknown = model["vocab"], [model["vocab"][model["unk_token"]]]

    def tokens_of(word: str) -> list[int]:
        tokens, prefix = [], ""
        while 0 < len(word) <= model["max_input_chars_per_word"]:
            ends = (end for end in range(len(word), 0, -1) if prefix + word[:end] in vocabulary)
            if not (end := next(ends, 0)):
                break
            tokens.append(vocabulary[prefix + word[:end]])
            word, prefix = word[end:], model["continuing_subword_prefix"]
        return unknown if word else tokens

    return tokens_of


def _byte_pairs(model: Step) -> Callable[[str], list[int]]:
    if model["continuing_subword_prefix"]:
        raise NotImplementedError("BPE with a continuing_subword_prefix")
    vocabulary, ranks = model["vocab"], {tuple(pair): n for n, pair in enumerate(model["merges"])}
    unknown = vocabulary.get(model["unk_token"])

    def tokens_of(word: str) -> list[int]:
        if model["ignore_merges"] and word in vocabulary:
            return [vocabulary[word]]
        parts = [*word[:-1], word[-1] + (model["end_of_word_suffix"] or "")]
        while pairs := [
            (ranks[pair], n) for n, pair in enumerate(pairwise(parts)) if pair in ranks
        ]:
            first = min(pairs)[1]
            parts[first : first + 2] = [parts[first] + parts[first + 1]]
        return list(_numbers(parts, vocabulary, unknown, model["byte_fallback"], model["fuse_unk"]))

    return tokens_of


def _unigram(model: Step) -> Callable[[str], list[int]]:
    scores, longest = dict(model["vocab"]), max(len(piece) for piece, _ in model["vocab"])
    vocabulary = {piece: n for n, (piece, _) in enumerate(model["vocab"])}
    unknown, of_unknown = model["unk_id"], min(scores.values()) - UNKNOWN_PENALTY

    def score_of(piece: str) -> float:
        return scores.get(piece, of_unknown if len(piece) == 1 else -math.inf)

    def tokens_of(word: str) -> list[int]:
        # For each length, the best score of that beginning of the word, and its pieces.
        best: list[tuple[float, list[str]]] = [(0.0, [])]
        for end in range(1, len(word) + 1):
            endings = [word[start:end] for start in range(max(0, end - longest), end)]
            last = max(endings, key=lambda piece: best[-len(piece)][0] + score_of(piece))
            score, before = best[-len(last)]
            best.append((score + score_of(last), [*before, last]))
        return list(_numbers(best[-1][1], vocabulary, unknown, model["byte_fallback"], fuses=True))

    return tokens_of


def _numbers(
    pieces: list[str], vocabulary: dict[str, int], unknown: int | None, as_bytes: bool, fuses: bool
) -> Iterator[int]:
    """Each piece's number. Unknown ones become their bytes, or else the `unknown` token."""
    for is_known, run in groupby(pieces, vocabulary.__contains__):
        for piece in ["".join(run)] if fuses and not is_known else run:
            names = (
                [piece] if is_known or not as_bytes else [f"<0x{b:02X}>" for b in piece.encode()]
            )
            if all(name in vocabulary for name in names):
                yield from (vocabulary[name] for name in names)
            elif unknown is not None:
                yield unknown


MODELS = {"WordPiece": _word_piece, "BPE": _byte_pairs, "Unigram": _unigram}
