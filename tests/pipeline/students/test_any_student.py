"""One suite for every student, the example among them, and Fisher values for any layer."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny_encoders import EXAMPLE, example_student
from torch import nn
from torch.nn.functional import cross_entropy

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import question_key
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.factory import KINDS, student_for
from logitbank.pipeline.students.light import LightStudent
from logitbank.pipeline.students.own import find_student
from logitbank.pipeline.students.questions import with_features
from logitbank.pipeline.training.dataset import Batch
from logitbank.pipeline.training.fisher import (
    anchor,
    fisher,
    mapped_squares,
    penalty,
    squared_gradients,
)

TEXTS = ["Where is the hook?", "Why?", "What is the grasper doing to the gallbladder now?"]
TOP = {"blocks": 2, "width": 8, "heads": 2, "hidden": 16, "activation": "gelu", "epsilon": 1e-6}
WITH_TOPS = [f"{kind} with a top" for kind in ("pooling", "light", "example")]
CPU = torch.device("cpu")


def encoded(texts, seed=0):
    chance = np.random.default_rng(seed)
    return with_features(texts, {question_key(t): chance.normal(size=6) for t in texts}, CPU)


@pytest.fixture
def batch():
    patches = torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(1))
    return Batch(patches, encoded(TEXTS), positions=torch.arange(3), labels=torch.tensor([0, 1, 1]))


def made(name):
    kind, text = name.split()[0], name.endswith("text")
    settings = StudentSettings(kind=kind, width=16) if kind in KINDS else example_student(width=16)
    torch.manual_seed(0)
    features = {"shape": (4, 8), "encoder": {"top": TOP if name.endswith("top") else None}}
    features |= {"text": {"width": 6}} if text else {}
    return student_for(settings, features, ["no", "yes"]).cpu().eval()


@pytest.fixture(params=[*KINDS, "light with text", "example", "example with text", *WITH_TOPS])
def student(request):
    return made(request.param)


def by_hand(student, batch):
    expected = {name: torch.zeros_like(weight) for name, weight in student.named_parameters()}
    for n in range(3):
        student.eval().zero_grad()
        logits = student(batch.patches[n : n + 1], batch.questions[n : n + 1])
        cross_entropy(logits, batch.labels[n : n + 1]).backward()
        for name, weight in student.named_parameters():
            expected[name] += 0 if weight.grad is None else weight.grad.square() / 3
    return expected


def test_a_row_does_not_depend_on_its_batch(student, batch):
    alone = [student(batch.patches[n : n + 1], batch.questions[n : n + 1]) for n in range(3)]
    torch.testing.assert_close(student(batch.patches, batch.questions), torch.cat(alone))


def test_rows_that_share_frames_get_the_logits_that_they_would_get_apart(student, batch):
    first = Asked(batch.patches[:2], encoded(TEXTS), torch.tensor([1, 0, 1]))
    both = first.followed_by(batch)
    apart = student(torch.cat([batch.patches[[1, 0, 1]], batch.patches]), 2 * encoded(TEXTS))
    torch.testing.assert_close(student.logits_for(both), apart)
    torch.testing.assert_close(student.logits_for(both.some(torch.tensor([5, 0]))), apart[[5, 0]])


def test_it_reads_both_the_image_and_the_question(student, batch):
    logits = student(batch.patches, batch.questions)
    assert not torch.allclose(logits, student(batch.patches.roll(1, 0), batch.questions), atol=1e-5)
    assert not torch.allclose(logits, student(batch.patches, batch.questions[::-1]), atol=1e-5)


def test_a_grown_head_keeps_the_old_logits(student, batch):
    before = student(batch.patches, batch.questions)
    student.grow(["hook", "no"])
    assert student.answers == ["no", "yes", "hook"]
    torch.testing.assert_close(student(batch.patches, batch.questions)[:, :2], before)


def test_it_copes_with_any_words(student, batch):
    questions = encoded(["どこですか", "Πού είναι;", "?", "very " * 300])
    logits = student(batch.patches[:1].expand(4, -1, -1), questions)
    assert logits.isfinite().all() and len(logits[:, 0].unique()) == 4


def test_it_learns(student, batch):
    optimiser = torch.optim.Adam(student.parameters(), 1e-2)
    for _ in range(30):
        loss = cross_entropy(student(batch.patches, batch.questions), batch.labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.1


def test_the_fast_fisher_values_and_the_general_ones_agree(student, batch):
    general = {name: own / 3 for name, own in squared_gradients(student, batch).items()}
    for values in (fisher(student, [batch]), general):
        torch.testing.assert_close(values, by_hand(student, batch), rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("name", ["light with text", "example with text"])
def test_it_reads_the_text_encoders_features_and_says_if_it_has_none(name, batch):
    student = made(name)
    logits = student(batch.patches, batch.questions)
    assert not torch.allclose(logits, student(batch.patches, encoded(TEXTS, seed=1)), atol=1e-5)
    with pytest.raises(LogitbankError, match="plain text"):
        student(batch.patches, TEXTS)


class Layered(Student):
    def __init__(self, layer, use):
        super().__init__(8, ["no", "yes"])
        self.layer, self.use = layer, use

    def represent(self, patches, questions):
        return self.use(self.layer, patches, questions).mean(1)


def tied():
    layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    layers[2].weight = layers[0].weight
    return layers


def linear():
    return nn.Linear(8, 8)


def of_lengths(layer, x, questions):
    return layer(x) * torch.tensor([len(text) / 9 for text in questions])[:, None, None]


def as_a_tokenizer(layer, x, questions):
    if not isinstance(questions, list | tuple):
        raise ValueError("text input must be a list")
    return layer(x)


# Each with how it is used, and whether vmap must be able to follow it.
LAYERS = {
    "conv": (lambda: nn.Conv1d(4, 4, 3, padding=1), lambda f, x, _: f(x), True),
    "gru": (lambda: nn.GRU(8, 8, batch_first=True), lambda f, x, _: f(x)[0], False),
    "lstm": (lambda: nn.LSTM(8, 8, batch_first=True), lambda f, x, _: f(x)[0], False),
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda f, x, _: f(x, x, x)[0],
        True,
    ),
    "batch norm": (lambda: nn.BatchNorm1d(4), lambda f, x, _: f(x), True),
    "bare": (lambda: nn.Parameter(torch.randn(4, 8)), lambda w, x, _: w * x, True),
    "scalar": (lambda: nn.Parameter(torch.tensor(2.0)), lambda w, x, _: w * x, True),
    "twice": (linear, lambda f, x, _: f(f(x).tanh()), True),
    "never": (linear, lambda f, x, _: x, True),
    "tied": (tied, lambda f, x, _: f(x), True),
    "frozen": (lambda: linear().requires_grad_(False), lambda f, x, _: f(x), True),
    "branch": (linear, lambda f, x, _: f(x) if x.sum() > 0 else x, False),
    "text": (linear, of_lengths, False),
    "tokenizer": (linear, as_a_tokenizer, False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_any_layer_has_fisher_values_a_penalty_and_a_file(name, batch):
    make, use, is_mapped = LAYERS[name]
    student = Layered(make(), use)
    values = fisher(student, [batch])
    assert all(layer.training for layer in student.modules())
    torch.testing.assert_close(values, by_hand(student, batch), rtol=1e-3, atol=1e-8)
    if is_mapped:
        assert mapped_squares(student, batch)
    state = anchor(student, values)
    student.grow(["hook"])
    assert penalty(student, state) == 0
    save_tensors(student.state_dict(), "weights")
    student.load_state_dict(load_file("weights"))


def test_an_error_that_is_not_vmaps_is_not_swallowed(batch):
    def starved(layer, x, questions):
        if not isinstance(questions, list):
            raise MemoryError("mapping")
        return layer(x)

    with pytest.raises(MemoryError, match="mapping"):
        fisher(Layered(linear(), starved), [batch])


def test_a_subclass_of_our_student_is_not_taken_to_be_plain():
    class Wider(LightStudent):
        pass

    assert LightStudent.has_plain_layers and not Wider.has_plain_layers


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"conv-gru"\n', '"conv-grus"\n', "Did you mean 'conv-grus'"),
        ('"conv-gru"\n', '"light"\n', "`kind` of its own"),
        (", question_width):", "):", "needs `__init__"),
        ("def represent", "def features", "needs `represent"),
        ("    def represent", "    forward = print\n\n    def represent", "never be called"),
        ("Settings(Student.Settings)", "Settings", "derive from"),
    ],
)
def test_a_file_that_cannot_work_is_refused_with_the_reason(tmp_path, old, new, said):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(LogitbankError, match=said):
        find_student("conv-gru", tmp_path / "mine.py")
