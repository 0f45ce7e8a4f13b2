"""Small text encoders and towers of the real classes, and the example student."""

import torch
import transformers as hf
from helpers import REPOSITORY

from logitbank.pipeline.bench.models import TINY, small_tokenizer
from logitbank.pipeline.students.own import OwnStudent, find_student

EXAMPLE = REPOSITORY / "examples" / "student.py"
TEXT = {**TINY, "vocab_size": 512, "max_position_embeddings": 40}
TEXT |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
TOWERS = {"text_config": TEXT, "vision_config": {**TINY, "image_size": 32, "patch_size": 8}}
SQUARE = {"height": 32, "width": 32}


def bert(kind="bert"):
    return [hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **TEXT))]


def clip():
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    return [hf.CLIPModel(hf.CLIPConfig(**TOWERS)), images]


def siglip():
    return [hf.SiglipModel(hf.SiglipConfig(**TOWERS)), hf.SiglipImageProcessorPil(size=SQUARE)]


BUILDERS = {"bert": bert, "roberta": lambda: bert("roberta"), "clip": clip, "siglip": siglip}


def save(name, folder, change=lambda model: model):
    torch.manual_seed(0)
    model, *others = BUILDERS[name]()
    for part in (change(model), *others, small_tokenizer(closes_text=True)):
        part.save_pretrained(folder)
    return str(folder)


def example_student(**settings):
    code, source = find_student("conv-gru", EXAMPLE)
    return OwnStudent(code.kind, source, code.Settings(**settings).model_dump(), code)
