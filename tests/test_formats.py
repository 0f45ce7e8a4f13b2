"""Stored data opens. The files under fixtures/ are never rewritten: a new version adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, KnownTeacher, contents, made_up_rows, true_scores
from safetensors.torch import load_file

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.replies import Address, Replies
from logitbank.cache.store import Store
from logitbank.cache.values import Reply
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.trainer import load_grounder
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training.loop import Snapshot
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.pipeline.vlm.adapters.lora import load_adapter
from logitbank.stages.bank.verification import problems

ROWS, LABELS = made_up_rows(range(3)), ["a", "b"]


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(REPOSITORY / "tests" / "fixtures" / "v1", tmp_path / "v1")


def test_every_fixture_is_whole(old):
    for name in ("store.zarr", "bank", "features.h5", "student", "grounding"):
        assert not list(problems(old / name))


def test_a_store_of_version_1_reads(old):
    loss = Store(old / "store.zarr").read([row.key for row in ROWS], LABELS, "loss")
    np.testing.assert_array_equal(loss, true_scores(ROWS, LABELS))


def test_a_bank_of_version_1_is_reused(old):
    teacher, out = KnownTeacher(Path("log")), Path("out.zarr")
    assert cache_scores(TeacherPass(teacher, ROWS, LABELS), out, Bank(old / "bank")).scored == 0
    loss = Store(out).read([row.key for row in ROWS], LABELS, "loss")
    np.testing.assert_array_equal(loss, true_scores(ROWS, LABELS))


def test_a_student_of_version_1_gives_its_logits_on_its_features(old):
    checkpoint, features = Checkpoint(old / "student"), Features(old / "features.h5")
    checkpoint.require_encoder(features)
    patches = torch.tensor(features.read(features.keys[:1]))
    logits = load_student(checkpoint).cpu()(patches, ["Where is the grasper?"])[0]
    expected = json.loads((old / "logits.json").read_text())
    assert dict(zip(checkpoint.answers, logits.tolist(), strict=True)) == pytest.approx(
        expected, abs=1e-4
    )


def test_replies_of_version_2_are_reused():
    replies = Replies(REPOSITORY / "tests/fixtures/v2/replies", writable=False)
    found = replies.find([Address("a" * 32, question) for question in ("Where?", "Why?", "Who?")])
    assert found == [Reply("left", True), Reply("because the", False), None]


def test_an_unfinished_run_of_version_2_goes_on_from_within_its_epoch():
    """It has taken one step of Adam, at a rate of 0.25, from weights of 1."""
    model, state = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 1, bias=False)}), {}
    optimiser = torch.optim.Adam(model.parameters())
    snapshot = Snapshot(REPOSITORY / "tests/fixtures/v2/unfinished", model, optimiser, state)
    assert snapshot.restore(epoch_steps=3) == [0.5] and state["fisher"].tolist() == [3]
    weight = model["head"].weight
    assert weight[0].tolist() == pytest.approx([0.75, 1.25])
    assert optimiser.state[weight]["exp_avg"][0].tolist() == pytest.approx([0.1, -0.1])
    snapshot.restore_generators()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))


@pytest.mark.parametrize(
    ("file", "opener"),
    [
        ("store.zarr/zarr.json", Store),
        ("bank/bank.json", Bank),
        ("student/student.json", Checkpoint),
        ("grounding/grounding.json", GroundingCheckpoint),
        ("features.h5", Features),
        ("features.h5", Features.require_room),
        (
            "store.zarr/zarr.json",
            lambda out: cache_scores(
                TeacherPass(KnownTeacher(Path("log")), ROWS, LABELS), out, Bank("b")
            ),
        ),
    ],
)
def test_a_newer_version_is_refused_by_name_and_left_alone(old, file, opener):
    content = (old / file).read_bytes().replace(b'"format_version": 1', b'"format_version": 7')
    (old / file).write_bytes(content.replace(b"logitbank.features 1", b"logitbank.features 7"))
    before = contents(old)
    with pytest.raises(LogitbankError, match=r"format version 7.*Upgrade"):
        opener(old / file.split("/")[0])
    assert contents(old) == before


def test_an_adapter_of_version_1_fits_its_model_and_a_grounding_gives_its_box(old, model_folder):
    grounded, vlm = (
        GroundingCheckpoint(old / "grounding"),
        VlmSpec.find(str(model_folder("idefics3"))).stock(),
    )
    load_adapter(vlm, adapter := Adapter(grounded.adapter_folder))
    saved = load_file(adapter.file("adapter_model.safetensors"))
    name = "vss.model-text_model-layers-1-self_attn-v_proj.block.scan.a_log"
    assert torch.equal(vlm.model.get_parameter(name).cpu(), saved[f"base_model.model.{name}"])
    patches = torch.linspace(-1, 1, 64).sin().view(1, 4, 16)
    _, box = load_grounder(grounded).cpu()(patches, ["Where is the grasper?"], ["left-top"])
    assert box[0].tolist() == pytest.approx(json.loads((old / "box.json").read_text()), abs=1e-5)
