"""One suite for every student."""

import pytest
import torch

from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.factory import KINDS, new_student
from logitbank.pipeline.students.visualbert import VisualBertStudent

QUESTIONS = ["Where is the hook?", "Why?", "What is the grasper doing to the gallbladder now?"]


@pytest.fixture(params=KINDS)
def student(request):
    torch.manual_seed(0)
    settings = StudentSettings(kind=request.param, width=32)
    return new_student(settings, (4, 8), ["no", "yes"]).cpu().eval()


@pytest.fixture
def patches():
    return torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(1))


def test_a_row_does_not_depend_on_its_batch(student, patches):
    alone = torch.cat([student(patches[n : n + 1], QUESTIONS[n : n + 1]) for n in range(3)])
    torch.testing.assert_close(student(patches, QUESTIONS), alone)


def test_it_reads_both_the_image_and_the_question(student, patches):
    logits = student(patches, QUESTIONS)
    assert not torch.allclose(logits, student(patches.roll(1, 0), QUESTIONS), atol=1e-5)
    assert not torch.allclose(logits, student(patches, QUESTIONS[1:] + QUESTIONS[:1]), atol=1e-5)


def test_a_grown_head_keeps_the_old_logits(student, patches):
    before = student(patches, QUESTIONS)
    student.grow(["hook", "no"])
    assert student.answers == ["no", "yes", "hook"]
    torch.testing.assert_close(student(patches, QUESTIONS)[:, :2], before)


def test_it_copes_with_any_words(student, patches):
    logits = student(
        patches[:1].expand(4, -1, -1), ["どこですか", "Πού είναι;", "?", "very " * 300]
    )
    assert logits.isfinite().all() and len(logits[:, 0].unique()) == 4


def test_it_learns_where_things_are_unless_it_is_visualbert(student, patches):
    """Patches that differ only in their order, so that a student without positions cannot."""
    if type(student) is VisualBertStudent:
        torch.testing.assert_close(student(patches, QUESTIONS), student(patches.flip(1), QUESTIONS))
        return
    scene = torch.randn(4, 8)
    patches, labels = torch.stack([scene, scene.flip(0)]), torch.tensor([0, 1])
    optimiser = torch.optim.Adam(student.parameters(), 3e-3)
    for _ in range(100):
        loss = torch.nn.functional.cross_entropy(student(patches, ["Where?"] * 2), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.1


@pytest.mark.parametrize(
    ("kind", "published"), [("visualbert", 184_186_900), ("visualbert-resmlp", 159_054_808)]
)
def test_the_papers_students_have_their_published_size(kind, published):
    settings = StudentSettings(kind=kind, width=2048, layers=6, heads=8)
    with torch.device("meta"):
        student = KINDS[kind](settings, 25, 512, [*map(str, range(20))])
    # 4,096 hashed word pieces stand where the paper has a vocabulary of 244.
    assert sum(weight.numel() for weight in student.parameters()) == published + (4096 - 244) * 2048
