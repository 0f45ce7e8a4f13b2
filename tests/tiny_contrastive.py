"""Small contrastive models of the real classes, saved as a user's folder would be."""

import string

import torch
import transformers as hf
from tiny_models import LIVELY, SQUARE, TOWER

from logitbank.pipeline.bench.models import small_tokenizer

TEXT = {**LIVELY, "vocab_size": 512, "max_position_embeddings": 80}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def gemma_tokenizer():
    """As SigLIP 2's checkpoints have it. It is told to use lower case, and does not."""
    letters = ["<pad>", "<eos>", "<unk>", "▁", *string.printable]
    return hf.GemmaTokenizer(
        {letter: n for n, letter in enumerate(letters)},
        merges=[],
        do_lower_case=True,
        add_eos_token=True,
        padding_side="right",
        model_input_names=["input_ids"],
    )


def build(name):
    tokenizer = small_tokenizer(closes_text=True)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    towers = {"text_config": TEXT, "vision_config": TOWER}
    match name:
        case "clip":
            return hf.CLIPModel(hf.CLIPConfig(**towers)), hf.CLIPProcessor(images, tokenizer)
        case "metaclip-2":
            config = hf.MetaClip2Config(**towers)
            return hf.MetaClip2Model(config), hf.CLIPProcessor(images, tokenizer)
        case "chinese-clip":
            config = hf.ChineseCLIPConfig(**towers)
            return hf.ChineseCLIPModel(config), hf.ChineseCLIPProcessor(images, tokenizer)
        case "altclip":
            text = TEXT | {"project_dim": 32}
            config = hf.AltCLIPConfig(text_config=text, vision_config=TOWER)
            return hf.AltCLIPModel(config), hf.AltCLIPProcessor(images, tokenizer)
        case "siglip":
            images = hf.SiglipImageProcessorPil(size=SQUARE)
            return hf.SiglipModel(hf.SiglipConfig(**towers)), hf.SiglipProcessor(images, tokenizer)
        case "siglip2":
            images = hf.Siglip2ImageProcessorPil()
            tower = {**LIVELY, "num_patches": 16}
            config = hf.Siglip2Config(text_config=TEXT, vision_config=tower)
            return hf.Siglip2Model(config), hf.Siglip2Processor(images, gemma_tokenizer())
        case "siglip2-fixed":
            # At a fixed size, SigLIP 2 has the classes of the first SigLIP.
            images = hf.SiglipImageProcessorPil(size=SQUARE)
            model = hf.SiglipModel(hf.SiglipConfig(**towers))
            return model, hf.SiglipProcessor(images, gemma_tokenizer())
        case "dual-encoder":
            config = hf.VisionTextDualEncoderConfig.from_vision_text_configs(
                hf.ViTConfig(**TOWER), hf.BertConfig(**TEXT)
            )
            processor = hf.VisionTextDualEncoderProcessor(images, tokenizer)
            return hf.VisionTextDualEncoderModel(config), processor


NAMES = [
    "clip",
    "siglip",
    "siglip2",
    "siglip2-fixed",
    "metaclip-2",
    "chinese-clip",
    "altclip",
    "dual-encoder",
]


def save(name, folder):
    torch.manual_seed(0)
    model, processor = build(name)
    model.logit_scale.data.fill_(3)
    if hasattr(model, "logit_bias"):
        model.logit_bias.data.fill_(-2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
