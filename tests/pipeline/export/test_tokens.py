"""The export's own reader of tokenizer.json, against the library's tokenizers."""

import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tiny_contrastive
import tiny_encoders
import transformers as hf
from helpers import REPOSITORY
from sentencepiece import sentencepiece_model_pb2
from tokenizers import pre_tokenizers

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.export.tokens import AWKWARD, write_tokenizer
from logitbank.pipeline.portable.tokenizer import Tokenizer
from logitbank.pipeline.portable.words import tidy
from logitbank.pipeline.teachers.encoders import TextEncoderSpec

LINES = (REPOSITORY / "docs/glossary.md").read_text().splitlines()


def trained(kind):
    return lambda: kind().train_new_from_iterator([LINES], 500, show_progress=False)


def from_sentencepiece(kind):
    """With the table of replacements that only SentencePiece itself writes."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(file := io.BytesIO()),
        vocab_size=400,
        minloglevel=2,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    specials = [(name, 0.0) for name in kind().get_vocab() if name != "▁"]
    vocabulary = sorted(specials, key=lambda one: kind().get_vocab()[one[0]])
    vocabulary += [
        (piece.piece, piece.score) for piece in model.pieces if piece.type == piece.NORMAL
    ]
    return kind(vocabulary, _spm_precompiled_charsmap=model.normalizer_spec.precompiled_charsmap)


TOKENIZERS = {
    "bert": trained(hf.BertTokenizer),
    "roberta": trained(hf.RobertaTokenizer),
    "clip": trained(hf.CLIPTokenizer),
    "albert": lambda: from_sentencepiece(hf.AlbertTokenizer),
    "xlm-roberta": lambda: from_sentencepiece(hf.XLMRobertaTokenizer),
    "deberta-v2": lambda: from_sentencepiece(hf.DebertaV2Tokenizer),
    "gemma": tiny_contrastive.gemma_tokenizer,
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return TextEncoderSpec.find(tiny_encoders.save("bert", tmp_path_factory.mktemp("bert"))).load()


def assert_same_tokens(encoder):
    settings = write_tokenizer(Path(), encoder, ["Is it known?"])
    ours = Tokenizer(json.loads(Path("tokenizer.json").read_bytes()), **settings)
    chance, words = random.Random(0), " ".join([*AWKWARD[:-1], *LINES[:20]]).split()
    parts = [*words, *"".join(AWKWARD[:-1]), *encoder.tokenizer.all_special_tokens, *200 * " "]
    for _ in range(300):
        text = tidy("".join(chance.choices(parts, k=12)))
        assert ours.tokens_of(text) == encoder.tokens_of([text])[0][0].tolist(), text


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_text_gets_the_librarys_tokens(encoder, name, monkeypatch):
    monkeypatch.setattr(encoder, "tokenizer", TOKENIZERS[name]())
    monkeypatch.setattr(encoder, "most_tokens", 200)
    assert_same_tokens(encoder)


def test_a_step_that_the_reader_lacks_is_named(encoder, monkeypatch):
    monkeypatch.setattr(encoder, "tokenizer", TOKENIZERS["bert"]())
    encoder.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.UnicodeScripts()
    with pytest.raises(LogitbankError, match="the pre-tokenizer UnicodeScripts"):
        write_tokenizer(Path(), encoder, [])


def test_a_tokenizer_that_does_more_than_its_file_says_is_refused(encoder, monkeypatch):
    real = encoder.tokens_of
    monkeypatch.setattr(
        encoder, "tokens_of", lambda texts: real([t.replace("?", "") for t in texts])
    )
    with pytest.raises(LogitbankError, match="other tokens for 'Why\\?'"):
        write_tokenizer(Path(), encoder, ["Why?"])
