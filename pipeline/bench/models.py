"""InstructBLIP built from its config, with tokenizers that need no network. Tests use it too."""

import copy
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from logitbank.pipeline.bench.workload import QUESTIONS
from logitbank.pipeline.defaults import PAPER_ANSWERS, PROMPT
from logitbank.pipeline.runtime.device import best_device
from logitbank.pipeline.runtime.kernels import MixedLinear, pack_weights, round_layers
from logitbank.pipeline.vlm.fused import fuse_tower
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.tokenization import Tokenization

FLAN = "google/flan-t5-base"
TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
VISION: dict[str, dict[str, int]] = {
    "tiny": {**TINY, "image_size": 28},
    "mid": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    },
    "true": {},
}
QFORMER: dict[str, dict[str, int]] = {"tiny": TINY, "mid": {"num_hidden_layers": 4}, "true": {}}
T5: dict[str, dict[str, int]] = {
    "tiny": {
        "d_model": 32,
        "d_ff": 64,
        "d_kv": 8,
        "num_heads": 4,
        "num_layers": 2,
        "vocab_size": 512,
    },
    "mid": {"d_model": 768, "d_ff": 2048, "d_kv": 64, "num_heads": 12, "num_layers": 12},
    "true": {"d_model": 2048, "d_ff": 5120, "d_kv": 64, "num_heads": 32, "num_layers": 24},
}


def small_tokenizer(closes_text: bool, extra: tuple[str, ...] = ()) -> Any:
    """Byte-level BPE, with T5's ids for padding (0) and the end (1)."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "</s>", *extra],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        [*PAPER_ANSWERS, *2 * QUESTIONS, *9 * ["Question: Short answer:"]], trainer
    )
    if closes_text:
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>"
    )


def instructblip(
    size: str, pretrained_t5: str | None = None, tokens_of: str | None = None, **t5: Any
) -> tuple[Any, Any]:
    """The model and its processor. Weights are random, but for those of `pretrained_t5`."""
    torch.manual_seed(0)
    if pretrained_t5:
        text_config = hf.AutoConfig.from_pretrained(pretrained_t5)
    else:
        flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        text_config = hf.T5Config(decoder_start_token_id=0, **{**T5[size], **flan, **t5})
    named = pretrained_t5 or tokens_of
    tokenizer = hf.AutoTokenizer.from_pretrained(named) if named else small_tokenizer(True)
    side = VISION[size].get("image_size", 224)
    processor = hf.InstructBlipProcessor(
        hf.BlipImageProcessorPil(size={"height": side, "width": side}),
        tokenizer,
        small_tokenizer(closes_text=True),
        num_query_tokens=32,
    )
    config = hf.InstructBlipConfig(
        # At the default range of 1e-10, a random tower gives every image the same features.
        vision_config={**VISION[size], "initializer_range": 0.02},
        qformer_config=QFORMER[size],
        text_config=text_config,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = hf.InstructBlipForConditionalGeneration(config)
    torch.nn.init.normal_(model.query_tokens)
    language = model.language_model
    if pretrained_t5:
        model.language_model = hf.AutoModelForSeq2SeqLM.from_pretrained(pretrained_t5)
    elif not language.config.scale_decoder_outputs:
        # Flan-T5's output layer is not its embedding.
        weight = torch.randn_like(language.lm_head.weight) * language.config.d_model**-0.5
        language.lm_head.weight = torch.nn.Parameter(weight)
    return model.eval().requires_grad_(False), processor


def built_instructblip(size: str, offline: bool) -> tuple[Any, Any]:
    """The model and its processor. Online, `mid` has a real T5, and `true` its tokenizer."""
    real = None if offline or size == "tiny" else FLAN
    return instructblip(size, real if size == "mid" else None, real)


def loaded_instructblip(size: str, offline: bool, precision: str = "float32") -> LoadedVlm:
    model, processor = built_instructblip(size, offline)
    vlm = _as_vlm(model.bfloat16() if precision == "bfloat16" else model, processor, precision)
    if precision != "int8":
        fuse_tower(vlm)
    round_layers(model, precision)
    pack_weights(model.to(best_device()))
    return vlm


def in_bfloat16_and_mixed(size: str, offline: bool) -> tuple[LoadedVlm, LoadedVlm]:
    """Two models with the same weights, made without a second whole copy in float32."""
    model, processor = built_instructblip(size, offline)
    mixed = _as_vlm(copy.deepcopy(model.bfloat16()), processor, "mixed")
    mixed.model.vision_model.float()
    fuse_tower(mixed)
    round_layers(mixed.model, "mixed")
    for part in mixed.model.modules():
        for name, weight in part.named_parameters(recurse=False):
            if not (isinstance(part, MixedLinear) and name == "weight"):
                weight.data = weight.data.float()
    pack_weights(mixed.model.to(best_device()))
    return _as_vlm(model.to(best_device()), processor, "bfloat16"), mixed


def _as_vlm(model: Any, processor: Any, precision: str) -> LoadedVlm:
    return LoadedVlm(model, Tokenization(processor, model.config, PROMPT), precision=precision)
