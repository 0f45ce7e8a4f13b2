"""Small models of the real classes, saved as a user's folder would be."""

import pytest
import torch
import transformers as hf

from logitbank.pipeline.bench.models import TINY, instructblip, small_tokenizer
from logitbank.pipeline.runtime.pretrained import without_video

CHAT = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Large weights, so that every token and every pixel moves the scores.
LIVELY = {**TINY, "initializer_range": 0.2}
LLAMA = {**LIVELY, "model_type": "llama", "vocab_size": 512, "pad_token_id": 0, "eos_token_id": 1}
TOWER = {**LIVELY, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def idefics3():
    marks = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    tokenizer = small_tokenizer(closes_text=False, extra=marks)
    images = hf.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=CHAT)
    config = hf.Idefics3Config(
        vision_config=TOWER, text_config=LLAMA, scale_factor=2, image_token_id=2, pad_token_id=0
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def llava(language="llama"):
    tokenizer = small_tokenizer(closes_text=False, extra=("<image>",))
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    processor = hf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT,
    )
    config = hf.LlavaConfig(
        vision_config={**TOWER, "model_type": "clip_vision_model"},
        text_config={**LLAMA, "model_type": language, "num_key_value_heads": 2},
        image_token_index=2,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def qwen(family):
    marks = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    template = CHAT.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=24 * 32)
    processor = without_video(getattr(hf, f"{family}Processor"))(
        images, small_tokenizer(closes_text=False, extra=marks), chat_template=template
    )
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
    tower |= {"intermediate_size": 32, "out_hidden_size": 32, "initializer_range": 0.2}
    tower |= {
        "Qwen2VL": {"embed_dim": 32},
        "Qwen2_5_VL": {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen3VL": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    }[family]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {k: v for k, v in LLAMA.items() if k != "model_type"}
    text |= {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope, "bos_token_id": None}
    ids = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = getattr(hf, f"{family}Config")(
        text_config=text, vision_config=tower, **dict(zip(ids, range(2, 6), strict=True))
    )
    return getattr(hf, f"{family}ForConditionalGeneration")(config), processor


def instructblip_t5(**t5):
    model, processor = instructblip("tiny", **t5)
    for part in (model.vision_model, model.qformer, model.language_projection):
        for weight in part.parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.2)
    return model, processor


def instructblip_llama():
    t5_model, processor = instructblip("tiny")
    config = t5_model.config.to_dict() | {"text_config": LLAMA}
    model = hf.InstructBlipForConditionalGeneration(hf.InstructBlipConfig(**config))
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    return model, processor


def blip_vqa():
    tokenizer = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    processor = hf.BlipProcessor(hf.BlipImageProcessorPil(size=SQUARE), tokenizer)
    config = hf.BlipConfig(text_config=LIVELY, vision_config=TOWER, initializer_range=0.2)
    return hf.BlipForQuestionAnswering(config), processor


def git():
    tokenizer = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    model = hf.GitForCausalLM(hf.GitConfig(vision_config=TOWER, **LIVELY))
    return model, hf.GitProcessor(images, tokenizer)


def resnet():
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    return hf.ResNetModel(config), hf.ConvNextImageProcessorPil()


def dinov2():
    return hf.Dinov2Model(hf.Dinov2Config(**TINY)), hf.BitImageProcessorPil()


BUILDERS = {
    "idefics3": idefics3,
    "llava": llava,
    "llava-mistral": lambda: llava("mistral"),
    "qwen2-vl": lambda: qwen("Qwen2VL"),
    "qwen2.5-vl": lambda: qwen("Qwen2_5_VL"),
    "qwen3-vl": lambda: qwen("Qwen3VL"),
    "instructblip": instructblip_t5,
    "instructblip-tied": lambda: instructblip_t5(tie_word_embeddings=True),
    "instructblip-flan": lambda: instructblip_t5(pretrained_t5="google/flan-t5-small"),
    "instructblip-llama": instructblip_llama,
    "blip-vqa": blip_vqa,
    "git": git,
    "resnet": resnet,
    "dinov2": dinov2,
}


def save(name, folder):
    torch.manual_seed(0)
    for part in BUILDERS[name]():
        part.save_pretrained(folder)


def cases(names):
    """For `parametrize`. Some models take a tokenizer or weights from the hub."""
    from_hub = {"instructblip-flan", "blip-vqa", "git"}
    return [pytest.param(n, marks=pytest.mark.network) if n in from_hub else n for n in names]
