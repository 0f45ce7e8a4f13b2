"""An adapter as peft saves it is a teacher, with the scores that transformers and peft give."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from projects import run
from safetensors.torch import load_file, save_file
from tiny_models import CHAT
from tokenizers import normalizers

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest, file_digest
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import SMOLVLM
from logitbank.pipeline.runtime import hub
from logitbank.pipeline.scoring.teacher_choice import peft_base
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.model import LoadedVlm

TOLERANCE = 2e-3
ANSWERS = ["left", "left-top", "no"]
CONFIG, WEIGHTS = Path("tuned/adapter_config.json"), Path("tuned/adapter_model.safetensors")
ATTENTION = ["q_proj", "v_proj"]


@pytest.fixture
def rows(task):
    return read_task(task).rows[:2]


@pytest.fixture
def tuned(model_folder):
    """The folder `tuned`, with a LoRA on LLaVA's language model and vision tower."""
    tune(model_folder("llava"), peft.LoraConfig(r=2, target_modules=ATTENTION))
    return "tuned"


def tune(base, config, spread=0.1, **options):
    """Saves `tuned`, and gives the base with that adapter as peft runs it."""
    torch.manual_seed(0)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    model = peft.get_peft_model(load(str(base), dtype=torch.float32, **options), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += spread * torch.randn_like(weight)
    model.save_pretrained("tuned")
    return model.eval()


def edit(**changes):
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | changes))


def edit_weights(change):
    save_file(change(load_file(WEIGHTS)), WEIGHTS)


def fingerprint(model="tuned"):
    return digest(VlmSpec.find(model).recipe)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ATTENTION, **settings})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen2-vl", lora(use_rslora=True, rank_pattern={"v_proj": 3})),
        ("idefics3", lora(use_dora=True)),
        ("llava", peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"])),
        # Gemma's head is tied to its embeddings.
        ("gemma3", lora(target_modules="all-linear", modules_to_save=["lm_head", "embed_tokens"])),
        ("gemma3", lora(target_modules=["lm_head"])),
        ("gemma3", lora(target_modules=["embed_tokens"])),
    ],
)
def test_it_runs_on_the_fast_path_and_agrees_with_peft(model_folder, rows, name, config):
    by_peft = tune(model_folder(name), config).get_base_model()
    spec = VlmSpec.find("tuned")
    spec.check([rows[0]], ANSWERS)
    teacher = spec.load()
    expected = PlainScorer(LoadedVlm(by_peft, spec.tokenization())).score(rows, ANSWERS)
    assert isinstance(teacher, DecoderScorer) and spec.adapter is None and spec.name == "tuned"
    np.testing.assert_allclose(teacher.score(rows, ANSWERS), expected, rtol=0, atol=TOLERANCE)
    untuned = VlmSpec.find(str(model_folder(name))).load().score(rows, ANSWERS)
    assert np.abs(untuned - expected).max() > 10 * TOLERANCE


@pytest.mark.slow
@pytest.mark.network
def test_a_lora_on_real_smolvlm_agrees_with_transformers_and_peft(rows):
    name, _, commit = SMOLVLM.partition("@")
    model = tune(name, lora(r=4, revision=commit), spread=0.02, revision=commit)
    processor = transformers.AutoProcessor.from_pretrained(name, revision=commit, backend="pil")
    # Written out, so that it shares no tokenizing with the scorers.
    asked = f"User:<image>Question: {rows[0].question} Short answer:<end_of_utterance>"
    inputs = processor(
        text=[f"<|im_start|>{asked}\nAssistant: left-top<end_of_utterance>"],
        images=[[Image.open(rows[0].path)]],
        do_image_splitting=False,
        return_tensors="pt",
    )
    labels = inputs.input_ids.clone()
    labels[:, :-4] = -100
    with torch.inference_mode():
        expected = 4 * model(**inputs, labels=labels).loss.item()
    scores = VlmSpec.find("tuned").load().score(rows[:1], ANSWERS)
    assert scores[0, 1] == pytest.approx(expected, abs=TOLERANCE)


def test_cache_llm_takes_it(tuned, task):
    edit(use_later=None)
    assert run("cache-llm", task, "--model", tuned, "--out", "scores.zarr") == 0
    assert Store("scores.zarr").fingerprint == fingerprint()


def test_the_layers_may_have_the_names_of_an_older_transformers(tuned, rows):
    def older(key):
        key = key.replace("model.model.language_model.", "model.language_model.model.")
        return key.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")

    expected, before = VlmSpec.find(tuned).load().score(rows, ANSWERS), load_file(WEIGHTS)
    edit_weights(lambda saved: {older(key): value for key, value in saved.items()})
    assert before.keys().isdisjoint(load_file(WEIGHTS))
    np.testing.assert_array_equal(VlmSpec.find(tuned).load().score(rows, ANSWERS), expected)


def rename_weights(*changes):
    def older(key):
        for new, old in changes:
            key = key.replace(new, old)
        return key

    edit_weights(lambda saved: {older(key): value for key, value in saved.items()})


def scores_by_peft(model, processor, rows, prompt="user:<image> {}</s>\nassistant:", **options):
    """V of `left`, by transformers' own loss, for a model that ends a turn with `</s>`."""
    text = prompt.format(f"Question: {rows[0].question} Short answer:")
    image = Image.open(rows[0].path).resize((32, 32), Image.Resampling.BICUBIC)
    inputs = processor(images=[image], text=[text + " left</s>"], return_tensors="pt", **options)
    count = len(processor.tokenizer(" left</s>").input_ids)
    labels = inputs.input_ids.clone()
    labels[:, :-count] = -100
    with torch.inference_mode():
        return count * model(**inputs, labels=labels).loss.item()


def our_score(rows):
    spec = VlmSpec.find("tuned")
    spec.check(rows, ["left"])
    return pytest.approx(spec.load().score(rows[:1], ["left"]).item(), abs=TOLERANCE)


def processor_in(folder):
    return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


OLDEST = [
    ("model.model.language_model.", "model.language_model.model."),
    ("model.model.vision_tower.", "model.vision_tower.vision_model."),
    ("model.model.multi_modal", "model.multi_modal"),
    ("model.lm_head", "model.language_model.lm_head"),
]
LATER = [("model.vision_tower.", "model.vision_tower.vision_model.")]


@pytest.mark.parametrize(
    ("settings", "renamed", "old_settings"),
    [
        (
            {"target_modules": r"model\.language_model.*\.[qv]_proj"},
            OLDEST,
            {"target_modules": r"^(language_model).*\.(q_proj|v_proj)$"},
        ),
        (
            {"alpha_pattern": {"language_model.layers.0.*": 64, "v_proj": 1}},
            OLDEST,
            {"alpha_pattern": {"language_model.model.layers.0.*": 64, "v_proj": 1}},
        ),
        (
            {"rank_pattern": {"language_model.layers.1.self_attn.q_proj": 3}},
            OLDEST,
            {"rank_pattern": {"^language_model.model.layers.1.self_attn.q_proj": 3}},
        ),
        (
            {"exclude_modules": ".*vision_tower.*", "modules_to_save": ["lm_head"]},
            OLDEST,
            {"exclude_modules": "vision_tower.*", "modules_to_save": ["language_model.lm_head"]},
        ),
        (
            {"alpha_pattern": {"vision_tower.*": 64}},
            LATER,
            {"alpha_pattern": {"^model.vision_tower.vision_model.*": 64}},
        ),
        ({"exclude_modules": ".*vision_tower.*"}, [], {"exclude_modules": ".*vision_model.*"}),
    ],
)
def test_its_config_may_have_older_names_too(model_folder, rows, settings, renamed, old_settings):
    base = model_folder("llava")
    expected = scores_by_peft(tune(base, lora(**settings)), processor_in(base), rows)
    rename_weights(*renamed)
    edit(**old_settings)
    assert our_score(rows) == expected


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["qwen2-vl", "gemma3"])
def test_old_names_are_known_for_other_families(model_folder, rows, name):
    today = {"alpha_pattern": {"language_model.layers.0.*": 64}, "modules_to_save": ["lm_head"]}
    tune(model_folder(name), lora(target_modules=".*language_model.*[qv]_proj", **today))
    expected = VlmSpec.find("tuned").load().score(rows, ANSWERS)
    layers, head = "language_model.model.layers", "language_model.lm_head"
    if name == "qwen2-vl":
        layers, head = "model.layers", "lm_head"
    rename_weights(("model.language_model.layers", layers), ("lm_head", head))
    old = {"alpha_pattern": {f"{layers}.0.*": 64}, "modules_to_save": [head]}
    edit(target_modules=f"{layers}.*[qv]_proj", **old)
    np.testing.assert_array_equal(VlmSpec.find("tuned").load().score(rows, ANSWERS), expected)


def test_beside_full_weights_a_pattern_that_would_be_skipped_is_refused(tuned):
    shutil.copytree(peft_base(tuned), tuned, dirs_exist_ok=True)
    edit(alpha_pattern={"language_model.model.layers.0.*": 64})
    with pytest.raises(LogitbankError, match=r"alpha_pattern of .* matches no layer"):
        VlmSpec.find(tuned).load()


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json"])
def test_its_chat_template_comes_before_its_bases(model_folder, rows, file):
    base = shutil.copytree(model_folder("llava"), Path("base").resolve())
    model, processor = tune(base, lora()), processor_in(base)
    if file.endswith("jinja"):
        # Of the two files, transformers reads this one.
        (base / "chat_template.jinja").unlink()
        (base / "chat_template.json").write_text(json.dumps({"chat_template": CHAT}))
    before, template = fingerprint(), "Be brief. " + CHAT
    content = template if file.endswith("jinja") else json.dumps({"chat_template": template})
    Path("tuned", file).write_text(content)
    prompt = "Be brief. user:<image> {}</s>\nassistant:"
    assert our_score(rows) == scores_by_peft(model, processor, rows, prompt)
    assert fingerprint() != before


def test_its_image_processor_and_tokenizer_come_before_its_bases(model_folder, rows):
    base = model_folder("llava")
    model = tune(base, lora(target_modules=".*language_model.*q_proj"))
    processor, tower = processor_in(base), VlmSpec.find("tuned").vision_fingerprint
    processor.image_processor.image_mean = [0.1, 0.9, 0.1]
    processor.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    for part in (processor.image_processor, processor.tokenizer):
        part.save_pretrained("tuned")
    assert our_score(rows) == scores_by_peft(model, processor, rows)
    assert VlmSpec.find("tuned").vision_fingerprint != tower


def test_copies_of_its_bases_files_and_a_trainers_settings_change_no_fingerprint(tuned):
    before = fingerprint()
    for name in ("tokenizer.json", "processor_config.json", "chat_template.jinja"):
        shutil.copy(Path(peft_base(tuned), name), tuned)
    Path(tuned, "training_config.json").write_text("{}")
    assert fingerprint() == before


def test_a_template_for_text_alone_is_refused(tuned, rows):
    Path(tuned, "chat_template.jinja").write_text("{{ 'USER: ' + messages[0].content }}")
    with pytest.raises(LogitbankError, match="chat template cannot write a turn with an image"):
        VlmSpec.find(tuned).check(rows, ANSWERS)


def test_it_shares_its_bases_vision_tower_only_if_it_has_no_weights_for_that(tuned):
    base = VlmSpec.find(peft_base(tuned)).vision_fingerprint
    assert VlmSpec.find(tuned).vision_fingerprint != base
    edit_weights(lambda saved: {k: v for k, v in saved.items() if "language_model" in k})
    assert VlmSpec.find(tuned).vision_fingerprint == base


def test_the_fingerprint_is_of_the_base_and_the_adapter_and_not_of_their_places(tuned):
    first, base = fingerprint(), peft_base(tuned)
    assert first != fingerprint(base) and peft_base(base) is None

    shutil.copytree(base, "base")
    settings = json.loads(CONFIG.read_text())
    CONFIG.write_text(json.dumps(dict(reversed(settings.items()))))
    edit(base_model_name_or_path="../base", target_modules=settings["target_modules"][::-1])
    # Some trainers save this too.
    shutil.copy("base/config.json", tuned)
    assert fingerprint(str(shutil.copytree(tuned, "moved"))) == first

    seen = {first}
    edit(lora_alpha=3)
    seen.add(fingerprint())
    edit_weights(lambda saved: {key: 2 * value for key, value in saved.items()})
    seen.add(fingerprint())
    Path("base/chat_template.jinja").write_text("another")
    assert len(seen | {fingerprint()}) == 4


def test_the_fingerprint_needs_no_torch(tuned):
    code = (
        "import sys; from logitbank.pipeline.teachers.vlm import VlmSpec;"
        "VlmSpec.find('tuned').recipe; assert not {'torch', 'peft'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_hub_adapter_is_checked_without_its_weights_and_its_base_can_be_pinned(
    tuned, rows, monkeypatch
):
    expected, published, asked = fingerprint(), file_digest(WEIGHTS), []
    folders = {"lab/tuned": Path(tuned).resolve(), "lab/base": Path(peft_base(tuned))}
    edit(base_model_name_or_path="lab/base")
    WEIGHTS.unlink()

    def download(name, revision, patterns):
        assert not any(pattern.endswith(".safetensors") for pattern in patterns)
        asked.append((name, revision))
        return folders[name]

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub, "published_digest", lambda *_: published)
    assert peft_base("lab/tuned") == "lab/base"
    spec = VlmSpec.find("lab/tuned", pinned=lambda name: f"{name}@abc")
    assert asked[-1] == ("lab/base", "abc") and digest(spec.recipe) == expected
    spec.check([rows[0]], ANSWERS)
    edit(revision="v2")
    assert peft_base("lab/tuned") == "lab/base@v2"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda: edit(peft_type="PREFIX_TUNING"), "is a prompt-learning adapter"),
        (lambda: edit(alora_invocation_tokens=[5]), "cannot be merged"),
        (lambda: edit(base_model_name_or_path=None), "names no base model"),
        (lambda: edit(base_model_name_or_path="/no/such/base"), "there is no such folder"),
        (lambda: WEIGHTS.rename("tuned/adapter_model.bin"), "pickled ones are never loaded"),
    ],
)
def test_some_are_refused_on_sight(tuned, spoil, reason):
    spoil()
    with pytest.raises(LogitbankError, match=reason):
        VlmSpec.find(tuned)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda: edit(target_modules=["q_proj"]), "would be skipped"),
        (lambda: edit(target_modules=[*ATTENTION, "k_proj"]), "lacks 8 of the weights"),
        (lambda: edit(target_modules=["query"]), "not found in the base model"),
        (lambda: edit(alpha_pattern={"layers.7.*": 4}), r"'layers.7.\*' in the alpha_pattern"),
        (lambda: edit(rank_pattern={"k_proj": 4}), "'k_proj' in the rank_pattern of"),
        (lambda: edit(r=3), "size mismatch"),
        (lambda: edit(peft_type="LORA9"), "has no adapter LORA9"),
        (lambda: edit(use_later=True, use_never=None), "has no setting use_later"),
        (lambda: WEIGHTS.write_bytes(b"cut short"), "SafetensorError"),
    ],
)
def test_one_that_does_not_fit_is_refused_by_the_check_and_on_loading(tuned, rows, spoil, reason):
    spoil()
    spec = VlmSpec.find(tuned)
    for use in (lambda: spec.check([rows[0]], ANSWERS), spec.load):
        with pytest.raises(LogitbankError, match=reason):
            use()
