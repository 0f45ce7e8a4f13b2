"""A correction to what a teacher sees costs only the cells whose values it moves."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny_contrastive
import transformers
from helpers import make_task, write_csv
from PIL import Image
from projects import set_params, start_project

from logitbank.cache.keys import digest
from logitbank.cache.shortlist import SparseCells
from logitbank.pipeline.api import Trainer
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import CONTRASTIVE_PROMPT, PROMPT, SMOLVLM
from logitbank.pipeline.scoring.fill import Agreement, fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers import encoders
from logitbank.pipeline.teachers.encoders import EncoderSpec, TextEncoderSpec
from logitbank.pipeline.teachers.vlm_states import TowerStatesSpec
from logitbank.stages.continual.step import Step
from logitbank.stages.kinds import read_project

ANSWERS = ["yes", "No"]
# No teacher gives this, so a cell that has it was reused.
OLD = 1234.0
SIGLIP = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
SIGLIP_2 = "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
BLIP = "Salesforce/blip-vqa-base@787b3d35d57e49572baabd22884b3d5a05acf072"
RESNET = "microsoft/resnet-18@65a5785d9156231087c481e0c7dd33a5ff6f7e3e"
DINOV2 = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"


@pytest.fixture(autouse=True)
def old_cells_are_trusted(monkeypatch):
    """Scoring a few again would show that they are made up."""
    monkeypatch.setattr(Agreement, "require", lambda *_: None)


@pytest.fixture
def rows(tmp_path):
    """A square and a wide frame with a question in lower case, and the square with capitals."""
    for name, size in {"square": (24, 24), "wide": (128, 72)}.items():
        Image.radial_gradient("L").resize(size).save(f"{name}.png")
    asked = [("square", "is it?"), ("wide", "is it?"), ("square", "Is it CT?")]
    lines = [{"image": f"{name}.png", "question": text, "answer": "yes"} for name, text in asked]
    write_csv(tmp_path / "qa.csv", [line | {"split": "train"} for line in lines])
    return read_task(tmp_path).rows


def old_recipe(spec):
    """As release 6b8acb7 wrote it."""
    shared = {"files": spec.files.digests, "precision": "float32"}
    if spec.quantity == "logits":
        return shared | {
            "kind": "contrastive",
            "prompt": CONTRASTIVE_PROMPT,
            "contrastive_version": 1,
        }
    tuned = {"peft": spec.peft.recipe} if spec.peft else {}
    return shared | tuned | {"kind": "vlm", "prompt": PROMPT, "scoring_version": 1}


def old_tower(spec):
    return digest(["vision", spec.files.digests, "float32", 1])


def reused(spec, rows, bank):
    """For each row and answer, whether the old cell is kept."""
    old = np.full((len(rows), len(ANSWERS)), OLD, np.float32)
    bank.partition(digest(old_recipe(spec))).add([row.key for row in rows], ANSWERS, old, "")
    cells, hits = fill(TeacherPass(spec, rows, ANSWERS), bank)
    kept = cells.read() == OLD
    assert (hits.reused, hits.scored) == (kept.sum(), (~kept).sum())
    return kept.astype(int).tolist()


@pytest.mark.network
@pytest.mark.parametrize(
    ("find", "name", "fingerprint"),
    [
        (find_teacher, SMOLVLM, "cef9063e3615b073c329add86ee52a9b"),
        # With the prompt that it was then given by default, and with the bare question.
        (
            lambda name: replace(find_teacher(name), prompt=PROMPT),
            BLIP,
            "3a829eb5d52f08ac42c57b7f048d2e55",
        ),
        (find_teacher, BLIP, "dd992e0a59c4646adce01bb77022fd51"),
        (find_teacher, SIGLIP, "70f69aa1dbb3198db97cddf07fe03307"),
        (partial(EncoderSpec.find, grid=5), RESNET, "e669e541456f1e172b21155347b7dba5"),
        (partial(EncoderSpec.find, grid=5), DINOV2, "6e295ab4463c0cece9abada7ef8aeeec"),
        (partial(EncoderSpec.find, grid=5), SIGLIP_2, "7b199db86aca69b6fed4063f0923b3d0"),
        (TextEncoderSpec.find, SIGLIP, "d7fb1ce1a39ca715f809374145cb3d3a"),
    ],
)
def test_real_models_keep_the_fingerprints_that_the_last_release_gave(find, name, fingerprint):
    assert digest(find(name).recipe) == fingerprint


@pytest.mark.parametrize(
    "name", ["idefics3", "smolvlm2", "gemma3", "qwen2-vl", "instructblip", "instructblip-vicuna"]
)
def test_a_vlm_that_saw_the_whole_image_keeps_its_keys(model_folder, name):
    spec = find_teacher(model_folder(name))
    assert spec.recipe == old_recipe(spec) and spec.vision_fingerprint == old_tower(spec)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llava", [[1, 1], [0, 0], [1, 1]]),
        ("internvl", [[1, 1], [0, 0], [1, 1]]),
        ("llava-onevision", [[1, 1], [0, 0], [1, 1]]),
        ("llava-next", [[0, 0], [0, 0], [0, 0]]),
        ("paligemma", [[0, 0], [0, 0], [0, 0]]),
        ("clip", [[1, 1], [0, 0], [1, 1]]),
        ("siglip", [[1, 1], [1, 1], [1, 1]]),
        # transformers gives this type of model a tokenizer that uses lower case.
        ("siglip2", [[1, 1], [1, 1], [1, 1]]),
        ("siglip2-fixed", [[1, 0], [1, 0], [0, 0]]),
    ],
)
def test_only_the_cells_that_move_are_scored_again(model_folder, rows, bank, name, expected):
    is_contrastive = name in tiny_contrastive.NAMES
    folder = tiny_contrastive.save(name, Path("m")) if is_contrastive else model_folder(name)
    assert reused(find_teacher(folder), rows, bank) == expected


def test_a_square_is_scored_again_where_the_crop_was_smaller_than_it(rows, bank):
    folder = tiny_contrastive.save("clip", Path("m"))
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["image_processor"]["size"] = {"shortest_edge": 40}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    assert not np.any(reused(find_teacher(folder), rows, bank))


def test_a_shortlist_is_reused_with_what_it_rules_out(model_folder, rows, bank):
    spec, old = find_teacher(model_folder("llava")), np.full((3, 2), OLD, np.float32)
    cells = SparseCells.of(old, np.array(3 * [[True, False]]), old[:, 0])
    bank.partition(digest(old_recipe(spec))).add([row.key for row in rows], ANSWERS, cells, "")
    found, hits = fill(TeacherPass(spec, rows[::2], ANSWERS, top=1), bank)
    assert hits.scored == 0 and found.read().tolist() == 2 * [[OLD, np.inf]]


def test_a_cropped_images_tower_output_and_states_are_not_reused(model_folder, rows, bank):
    vlm = find_teacher(model_folder("llava"))
    old = old_recipe(vlm) | {"kind": "vlm-tower-states", "states_version": 1, "grid": 2}
    del old["prompt"]
    wanted = TeacherPass.of_images(TowerStatesSpec(vlm, 2), rows)
    states = np.full((2, 1, 4, 32), OLD, np.float32)
    bank.partition(digest(old)).add(wanted.keys, wanted.labels, states, "")
    kept = (fill(wanted, bank)[0].read() == OLD).any((1, 2, 3))
    by_name = {row.image: bool(is_kept) for row, is_kept in zip(wanted.rows, kept, strict=True)}
    assert by_name == {"square.png": True, "wide.png": False}
    assert old_tower(vlm) not in vlm.vision_fingerprints


@pytest.mark.filterwarnings("ignore:.*alpha_pattern keys did not match")
@pytest.mark.parametrize(
    ("alphas", "template", "is_kept"),
    [
        ({"v_proj": 3}, None, True),
        ({"language_model.layers.0.*": 3}, None, True),
        ({"^model.layers.0.*": 3}, None, False),
        ({}, "{# saved again #}", True),
        ({}, "Be brief.", False),
    ],
)
def test_an_adapter_is_scored_again_only_if_it_was_misread(
    model_folder, rows, bank, alphas, template, is_kept
):
    base = model_folder("qwen2-vl")
    model = transformers.AutoModelForImageTextToText.from_pretrained(str(base))
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], alpha_pattern=alphas)
    peft.get_peft_model(model, config).save_pretrained("tuned")
    if template:
        usual = (base / "chat_template.jinja").read_text()
        Path("tuned/chat_template.jinja").write_text(template + usual)
    assert reused(find_teacher("tuned"), rows[:1], bank) == [[is_kept, is_kept]]


def test_siglip_2_encodes_questions_in_lower_case_but_not_for_a_student_trained_without():
    folder = tiny_contrastive.save("siglip2-fixed", Path("m"))
    spec, questions = TextEncoderSpec.find(str(folder)), ["Is it CT?", "is it ct?"]
    np.testing.assert_allclose(*spec.load().encode(questions).cpu(), atol=1e-5)

    shutil.copytree(folder, "student/text-encoder")
    old = {"kind": "text-encoder", "files": spec.files.digests, "encoding_version": 1}
    earlier = TextEncoderSpec.saved_with(Path("student"), old | {"name": "m", "revision": None})
    assert earlier.recipe == old != spec.recipe
    assert np.ptp(earlier.load().encode(questions).cpu().numpy(), axis=0).max() > 0.01
    assert TextEncoderSpec.saved_with(Path("student"), spec.description).recipe == spec.recipe


@pytest.fixture
def old_student(model_folder, monkeypatch):
    """The trainer of `first`, a student whose questions SigLIP 2 encoded with their capitals."""
    text = str(tiny_contrastive.save("siglip2-fixed", Path("m").resolve()))
    features = {"encoder": str(model_folder("resnet")), "grid": 2, "text_encoder": text}
    trainer = Trainer("ft", student={"width": 8}, features=features, train={"epochs": 1})
    with monkeypatch.context() as patch:
        patch.setattr(encoders, "needs_lower_case", lambda _: False)
        trainer.train_step(make_task(Path("a")), "first")
    return trainer


def test_a_project_keeps_the_capitals_only_if_that_student_is_frozen(old_student, model_folder):
    root = start_project(Path("project"), [Path("a").resolve()], model_folder)
    set_params(root, features={"text_encoder": str(Path("m").resolve())})
    project, student = read_project(root), Checkpoint("first")
    shutil.copytree("first", Step(project, 1).model("ft", 0))
    assert not student.takes_text(project.text_encoder().recipe)
    project.frozen = {"steps": 1}
    assert student.takes_text(project.text_encoder().recipe)


def test_training_from_python_goes_on_with_the_capitals(old_student):
    old_student.train_step(make_task(Path("b"), 1), "second", after="first")
    assert Checkpoint("second").text_encoder == Checkpoint("first").text_encoder
