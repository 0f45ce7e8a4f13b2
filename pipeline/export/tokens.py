"""A text encoder's tokenizer for an export, once it is known to give the real one's tokens."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.portable.exported import TOKENIZER
from logitbank.pipeline.portable.tokenizer import Tokenizer
from logitbank.pipeline.portable.words import tidy
from logitbank.pipeline.teachers.encoders import TextEncoder

# What tokenizers treat differently: capitals, marks, numbers, accents, scripts, and great length.
AWKWARD = (
    "Isn't the CT's left-top lesion 12.5 mm² (≥ 1/2 cm), or 100%...?!",
    "Où est l\u2019œsophage? Größe der GEFÄ\u1e9eE, \ufb01brosis_2 \u2014 ΟΔΟΣ Привет",
    "胆嚢はどこ\uff1f 쓸개 पित्ताशय ถุงน้ำดี 🩺 \u200bzero\u00adwidth",
    "Is it cholecystocholedocholithiasis " + 12 * "abcdefghij",
    600 * "very ",
)


def write_tokenizer(folder: Path, encoder: TextEncoder, known: Sequence[str]) -> dict[str, Any]:
    """Write its file, and return the other arguments of `Tokenizer`."""
    real = encoder.tokenizer
    if not hasattr(real, "backend_tokenizer"):
        raise LogitbankError("its text encoder has no tokenizer.json")
    content, probe = real.backend_tokenizer.to_str(), real("a", return_special_tokens_mask=True)
    tokens, are_special = probe["input_ids"], probe["special_tokens_mask"]
    settings = {
        "lower_case": encoder.lower_case,
        "first": tokens[: are_special.index(0)],
        "last": tokens[len(tokens) - are_special[::-1].index(0) :],
        "most_tokens": encoder.most_tokens,
        "padding": real.pad_token_id if encoder.is_padded else None,
    }
    try:
        ours = Tokenizer(json.loads(content), **settings)
        for text in map(tidy, [*known, *AWKWARD]):
            if ours.tokens_of(text) != encoder.tokens_of([text])[0][0].tolist():
                raise LogitbankError(f"its text encoder would get other tokens for {text[:80]!r}")
    except NotImplementedError as step:
        raise LogitbankError(f"its tokenizer has {step}, which an export lacks") from None
    (folder / TOKENIZER).write_bytes(content.encode())
    return settings
