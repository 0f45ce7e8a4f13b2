"""Small models of the real classes, saved as a user's folder would be."""

import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import processors

from logitbank.pipeline.bench.models import TINY, instructblip, small_tokenizer
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.runtime.pretrained import unlock_pil_processors, without_video

CHAT = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ '<image>\n' if part.type == 'image' else part.text }}"
    "{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
GEMMA_CHAT = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{% for part in message.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}"
    "{% endfor %}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
# Large weights, so that every token and every pixel moves the scores.
LIVELY = {**TINY, "initializer_range": 0.2}
LLAMA = {**LIVELY, "model_type": "llama", "vocab_size": 512, "pad_token_id": 0, "eos_token_id": 1}
QWEN2 = {**LLAMA, "model_type": "qwen2", "num_key_value_heads": 2}
TOWER = {**LIVELY, "image_size": 32, "patch_size": 8}
DECODER_ONLY = {"use_decoder_only_language_model": True}
SQUARE = {"height": 32, "width": 32}


def idefics3():
    unlock_pil_processors()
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


def smolvlm2():
    _, processor = idefics3()
    # Its own processor cannot be made without torchvision, so this one is saved under its name.
    images = hf.SmolVLMImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = type("SmolVLMProcessor", (hf.Idefics3Processor,), {})(
        images, processor.tokenizer, image_seq_len=4, chat_template=CHAT
    )
    config = hf.SmolVLMConfig(
        vision_config=TOWER, text_config=LLAMA, scale_factor=2, image_token_id=2, pad_token_id=0
    )
    return hf.SmolVLMForConditionalGeneration(config), processor


def named_tokens(tokenizer, **names):
    """The same tokenizer, with these tokens as its attributes."""
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **{"pad_token": "<pad>", "eos_token": "</s>", **names},
    )


def livened(model):
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    return model


def gemma3():
    """The image is longer than a block of attention, and the prompt than the sliding window."""
    marks = {"image_token": "<image_soft_token>", "bos_token": "<bos>"}
    marks |= {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    turns = ("<start_of_turn>", "<end_of_turn>")
    tokenizer = small_tokenizer(closes_text=False, extra=(*marks.values(), *turns))
    # As in Gemma's own vocabulary, a run of line breaks is one token.
    tokenizer.add_tokens(["\n\n", "\n\n\n"])
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessorPil(size=SQUARE),
        named_tokens(tokenizer, **marks),
        chat_template=GEMMA_CHAT,
        image_seq_length=64,
    )
    text = {**LLAMA, "model_type": "gemma3_text", "num_hidden_layers": 3, "head_dim": 8}
    text |= {"num_key_value_heads": 2, "query_pre_attn_scalar": 16, "sliding_window": 72}
    text |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    config = hf.Gemma3Config(
        text_config=text,
        vision_config={**TOWER, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=64,
        image_token_index=2,
        boi_token_index=4,
        eoi_token_index=5,
    )
    model = livened(hf.Gemma3ForConditionalGeneration(config))
    model.generation_config.eos_token_id = [1, 7]
    return model, processor


def paligemma():
    """Its whole prompt attends both ways, and its positions start at 1."""
    tokenizer = small_tokenizer(closes_text=False, extra=("<image>", "<bos>"))
    images = hf.SiglipImageProcessorPil(size=SQUARE, image_seq_length=16)
    named = named_tokens(tokenizer, image_token="<image>", bos_token="<bos>")
    config = hf.PaliGemmaConfig(
        text_config={**LLAMA, "model_type": "gemma", "num_key_value_heads": 1, "head_dim": 8},
        vision_config={**TOWER, "vision_use_head": False},
        image_token_index=2,
        projection_dim=32,
    )
    model = livened(hf.PaliGemmaForConditionalGeneration(config))
    return model, hf.PaliGemmaProcessor(images, named)


def llava_onevision():
    grids = [[32, 32], [32, 64], [64, 32], [64, 64]]
    processor = without_video(hf.LlavaOnevisionProcessor)(
        hf.LlavaOnevisionImageProcessorPil(size=SQUARE, image_grid_pinpoints=grids),
        small_tokenizer(closes_text=False, extra=("<image>", "<video>", "<|im_start|>")),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=CHAT_ML,
    )
    config = hf.LlavaOnevisionConfig(
        vision_config={**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=QWEN2,
        image_token_index=2,
        video_token_index=3,
        image_grid_pinpoints=grids,
    )
    return livened(hf.LlavaOnevisionForConditionalGeneration(config)), processor


def llava_next():
    """As in the real one, every grid has several tiles, and the size of the crop is a tile's."""
    grids = [[32, 64], [64, 32], [64, 64]]
    images = hf.LlavaNextImageProcessorPil(
        size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=grids
    )
    processor = hf.LlavaNextProcessor(
        images,
        small_tokenizer(closes_text=False, extra=("<image>",)),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT,
    )
    config = hf.LlavaNextConfig(
        vision_config={**TOWER, "model_type": "clip_vision_model"},
        text_config=LLAMA,
        image_token_index=2,
        image_grid_pinpoints=grids,
    )
    return hf.LlavaNextForConditionalGeneration(config), processor


def internvl():
    marks = {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    marks |= {"start_image_token": "<img>", "end_image_token": "</img>"}
    tokenizer = small_tokenizer(closes_text=False, extra=(*marks.values(), "<|im_start|>"))
    processor = without_video(hf.InternVLProcessor)(
        hf.GotOcr2ImageProcessorPil(size=SQUARE, max_patches=4),
        named_tokens(tokenizer, **marks),
        image_seq_length=4,
        chat_template=CHAT_ML.replace("<image>", "<IMG_CONTEXT>"),
    )
    config = hf.InternVLConfig(
        vision_config=TOWER, text_config=QWEN2, image_token_id=2, image_seq_length=4
    )
    return livened(hf.InternVLForConditionalGeneration(config)), processor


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
    # Unlike T5's tokenizer, Llama's does not close a text with the end token.
    processor.tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    config = t5_model.config.to_dict() | {"text_config": LLAMA, **DECODER_ONLY}
    model = hf.InstructBlipForConditionalGeneration(hf.InstructBlipConfig(**config))
    return livened(model), processor


def instructblip_vicuna():
    """As Salesforce saved it: one token starts, ends and stands for the unknown, the id of padding
    is -1, and the embeddings stop short of `<image>`."""
    t5_model, t5_processor = instructblip("tiny")
    tokenizer = small_tokenizer(closes_text=False)
    start = processors.TemplateProcessing("</s> $A", None, [("</s>", 1)])
    tokenizer.backend_tokenizer.post_processor = start
    tokenizer = named_tokens(tokenizer, bos_token="</s>", unk_token="</s>")
    text = {**LLAMA, "vocab_size": len(tokenizer), "pad_token_id": -1}
    config = t5_model.config.to_dict() | {
        "text_config": text,
        "image_token_index": None,
        **DECODER_ONLY,
    }
    model = hf.InstructBlipForConditionalGeneration(hf.InstructBlipConfig(**config))
    # transformers now refuses to save the -1 here.
    model.generation_config.pad_token_id = None
    images, qformer_tokenizer = t5_processor.image_processor, t5_processor.qformer_tokenizer
    return livened(model), hf.InstructBlipProcessor(images, tokenizer, qformer_tokenizer)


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
    "smolvlm2": smolvlm2,
    "gemma3": gemma3,
    "paligemma": paligemma,
    "llava-onevision": llava_onevision,
    "llava-next": llava_next,
    "internvl": internvl,
    "llava": llava,
    "llava-mistral": lambda: llava("mistral"),
    "qwen2-vl": lambda: qwen("Qwen2VL"),
    "qwen2.5-vl": lambda: qwen("Qwen2_5_VL"),
    "qwen3-vl": lambda: qwen("Qwen3VL"),
    "instructblip": instructblip_t5,
    "instructblip-tied": lambda: instructblip_t5(tie_word_embeddings=True),
    "instructblip-flan": lambda: instructblip_t5(pretrained_t5="google/flan-t5-small"),
    "instructblip-llama": instructblip_llama,
    "instructblip-vicuna": instructblip_vicuna,
    "blip-vqa": blip_vqa,
    "git": git,
    "resnet": resnet,
    "dinov2": dinov2,
}


def save(name, folder):
    torch.manual_seed(0)
    for part in BUILDERS[name]():
        part.save_pretrained(folder)


def edge_rows(folder):
    """One question about three wide frames: empty, with a tool at the left, and at the right."""
    folder.mkdir()
    lines = ["image,question,answer,split"]
    for name, left in {"none": -99, "left": 0, "right": 116}.items():
        frame = Image.new("RGB", (128, 72), "darkred")
        frame.paste("white", (left, 16, left + 12, 56))
        frame.save(folder / f"{name}.png")
        lines.append(f"{name}.png,Where is the Tool?,{name},train")
    (folder / "qa.csv").write_text("\n".join(lines))
    return read_task(folder).rows


def cases(names):
    """For `parametrize`. Some models take a tokenizer or weights from the hub."""
    from_hub = {"instructblip-flan", "blip-vqa", "git"}
    return [pytest.param(n, marks=pytest.mark.network) if n in from_hub else n for n in names]
