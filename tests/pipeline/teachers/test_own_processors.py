"""Each family of VLM against transformers' own processor and loss, with none of our code.

The frames are wide, and differ only at their edges.
"""

import functools

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.lvlm.cached_generator import generator_for
from logitbank.pipeline.runtime.processors import cuts_images, show_whole
from logitbank.pipeline.teachers.vlm import VlmSpec

TOLERANCE = 2e-3
QUESTION = "Where is the Tool?"
ASKED, ANSWERS = f"Question: {QUESTION} Short answer:", ["left-top", "No"]
VLMS = [name for name in tiny_models.BUILDERS if name not in ("resnet", "dinov2")]
# Their processors crop an image that is not a square of their size.
CROPPING = {"llava", "llava-mistral", "git"}
ONE_TILE = [[32, 32]]
UNTILED = {
    "idefics3": {"do_image_splitting": False},
    "smolvlm2": {"do_image_splitting": False},
    "internvl": {"crop_to_patches": False},
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny_models.edge_rows(tmp_path_factory.mktemp("task") / "edges")


def with_labels(name, processor, image, answer):
    """The inputs and labels with which transformers would tune this family on the answer."""
    process = functools.partial(processor, return_tensors="pt", **UNTILED.get(name, {}))
    tokenizer = processor.tokenizer
    if name == "paligemma":
        return process(images=image, text="<image>" + ASKED, suffix=answer)
    if name in ("blip-vqa", "instructblip", "instructblip-tied", "instructblip-flan"):
        labels = tokenizer(answer, return_tensors="pt").input_ids
        text = QUESTION if name == "blip-vqa" else ASKED
        return {**process(images=image, text=text), "labels": labels}
    if processor.chat_template:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": ASKED}]}
        reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
        whole, image = processor.apply_chat_template([turn, reply]).rstrip(), [[image]]
    else:
        prompt, whole = ASKED, f"{ASKED} {answer}{tokenizer.eos_token or ''}"
    inputs = process(images=image, text=[whole])
    asked = process(images=image, text=[prompt])
    # InstructBLIP's Q-Former reads the prompt alone.
    inputs.update({key: value for key, value in asked.items() if key.startswith("qformer")})
    # GIT's tokenizer closes every text with the end token.
    start = asked.input_ids.shape[1] - (name == "git")
    labels = inputs.input_ids.clone()
    labels[:, :start] = -100
    return {**inputs, "labels": labels}


def stock(name, folder):
    """The saved model, and the processor that was saved with it."""
    built, processor = tiny_models.BUILDERS[name]()
    model = type(built).from_pretrained(folder).eval()
    if name in ("llava-next", "llava-onevision"):
        model.config.image_grid_pinpoints = ONE_TILE
        processor.image_processor.image_grid_pinpoints = ONE_TILE
    if name.startswith("instructblip"):
        processor.num_query_tokens = model.config.num_query_tokens
        model.config.image_token_index = processor.tokenizer.convert_tokens_to_ids("<image>")
    if name == "instructblip-vicuna":
        # Its embeddings stop short of `<image>`, whose own the image replaces.
        words = model.get_input_embeddings()
        words.weight = torch.nn.Parameter(torch.cat([words.weight, words.weight[:8]]))
    return model, processor


@torch.inference_mode()
def loss_by_transformers(name, model, processor, row, answer):
    image = Image.open(row.path)
    if name in CROPPING:
        image = image.resize((32, 32), Image.Resampling.BICUBIC)
    inputs = dict(with_labels(name, processor, image, answer))
    count = int((inputs["labels"] != -100).sum())
    if name == "blip-vqa":
        # Its decoder starts from a token of its own, in the place of [CLS].
        inputs["labels"][0, 0], count = model.decoder_start_token_id, count - 1
    return count * model(**inputs).loss.item()


@pytest.mark.parametrize("name", tiny_models.cases(VLMS))
def test_v_is_the_models_own_loss_on_the_whole_frame(model_folder, rows, name):
    model, processor = stock(name, model_folder(name))
    expected = np.array(
        [[loss_by_transformers(name, model, processor, r, a) for a in ANSWERS] for r in rows]
    )
    scores = VlmSpec.find(str(model_folder(name))).load().score(rows, ANSWERS)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=TOLERANCE)
    assert min(np.abs(scores[n] - scores[0]).max() for n in (1, 2)) > 2 * TOLERANCE


@pytest.mark.parametrize("name", ["llava", "llava-mistral", "internvl"])
def test_a_reply_is_the_models_own_on_the_whole_frame(model_folder, rows, name):
    model, processor = stock(name, model_folder(name))
    spec, seen = VlmSpec.find(str(model_folder(name))), []
    image = Image.open(rows[1].path).resize((32, 32), Image.Resampling.BICUBIC)
    inputs = with_labels(name, processor, image, "")
    prompt = inputs["input_ids"][inputs["labels"] == -100][None]
    written = model.generate(prompt, pixel_values=inputs["pixel_values"], max_new_tokens=4)
    expected = processor.decode(written[0, prompt.shape[1] :], skip_special_tokens=True).strip()

    vlm = spec.loaded()
    embeddings = vlm.model.model.vision_tower.embeddings
    with embeddings.register_forward_pre_hook(lambda _, given: seen.append(given[0].cpu())):
        (reply,) = generator_for(spec, vlm).reply([asking(rows[1], spec.prompt)], 4)
    torch.testing.assert_close(seen[0], inputs["pixel_values"])
    assert reply.text == expected


def image_processors():
    """Those of every image-text and contrastive model that transformers can load here."""
    from transformers.models.auto import image_processing_auto, modeling_auto

    kinds = {
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        *("clip", "siglip", "siglip2", "chinese_clip"),
    }
    listed = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    names = {listed[kind].get("pil") for kind in kinds & listed.keys()} - {None}
    classes = (getattr(transformers, name) for name in sorted(names))
    return [kind() for kind in classes if not getattr(kind, "is_dummy", False)]


def test_every_processor_that_is_changed_gets_a_new_fingerprint_even_with_no_saved_settings():
    config, changed = transformers.LlavaConfig(), set()
    for images in image_processors():
        saved, kind = images.to_dict(), type(images).__name__
        options = show_whole(images, config)
        assert not getattr(images, "do_center_crop", False)
        if images.to_dict() != saved or "crop_to_patches" in options:
            assert cuts_images(saved) and cuts_images({"image_processor_type": kind}), kind
            changed.add(kind.removesuffix("ImageProcessorPil"))
    assert changed >= {"CLIP", "Llava", "LlavaNext", "LlavaOnevision", "GotOcr2", "Chameleon"}


def test_a_processor_that_crops_in_another_way_is_refused(rows):
    model, processor = tiny_models.llava()
    processor.image_processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for part in (model, processor):
        part.save_pretrained("model")
    spec = VlmSpec.find("model")
    for use in (spec.load, lambda: spec.check(rows, ANSWERS)):
        with pytest.raises(LogitbankError, match="cuts off the sides of a wide image"):
            use()
