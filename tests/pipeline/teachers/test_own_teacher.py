"""A teacher of the user's own is scored again when it changes, and only then."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY
from projects import run
from safetensors.torch import save_file

from logitbank.pipeline.api import LogitbankError, cache_llm, load_image, read_task
from logitbank.pipeline.scoring.teacher_choice import find_teacher

ANSWERS = ["yes", "no", "left"]
LATE = """
from pathlib import Path
import numpy as np

def load():
    def teacher(images, questions, answers):
        scale = np.load(Path(__file__).parent / "scale.npy")
        return scale * np.array([[len(q) % len(a) for a in answers] for q in questions])
    return teacher
"""


class Net(torch.nn.Module):
    answers = ("No", "left", "yes", "other")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(3, 4))
        self.temperature, self.calls = 1.0, []

    def forward(self, images, questions):
        self.calls.append(len(images))
        colours = torch.tensor(np.array([np.mean(image, (0, 1)) for image in images]))
        return self.layers(colours.float() / 255) / self.temperature


def fingerprint(teacher):
    return find_teacher(teacher).recipe


@pytest.fixture
def scored(task, capsys):
    def cells(file):
        assert run("cache-llm", task, "--model", file, "--out", "s.zarr", "--json") == 0
        return json.loads(capsys.readouterr().out)["scored"]

    return cells


def test_editing_a_file_or_its_weights_scores_again_and_moving_it_does_not(scored):
    Path("first").mkdir()
    file = Path(shutil.copy(REPOSITORY / "examples/teacher.py", "first"))
    save_file({"words.weight": torch.ones(256, 48)}, "first/teacher.safetensors")
    whole = scored(file)
    assert whole > 0 == scored(file)
    file = Path("first").rename("moved") / "teacher.py"
    assert scored(file) == 0
    save_file({"words.weight": torch.zeros(256, 48)}, "moved/teacher.safetensors")
    assert scored(file) == whole
    file.write_text(file.read_text().replace("- 0.5", "- 0.25"))
    assert scored(file) == whole


def test_weights_that_are_read_at_each_call_count_too(scored):
    Path("late.py").write_text(LATE)
    np.save("scale.npy", 1.0)
    whole = scored("late.py")
    np.save("scale.npy", 2.0)
    assert [scored("late.py"), scored("late.py")] == [whole, 0]


def test_a_module_is_run_without_dropout_by_its_own_answers_and_left_as_it_was(task):
    rows, net = read_task(task).rows, Net()
    store = cache_llm(rows, ANSWERS, net, "s.zarr")
    assert net.training and store.labels == ["No", "left", "yes"]
    expected = net.eval()([load_image(row) for row in rows], None).detach()[:, :3]
    np.testing.assert_allclose(store.read([row.key for row in rows]), expected, atol=1e-6)


def test_a_modules_fingerprint_follows_its_weights_and_settings_but_not_its_use():
    net = Net()
    first = fingerprint(net)
    assert fingerprint(net.eval()) == fingerprint(Net()) == first
    net.temperature = 2.0
    warmer = fingerprint(net)
    net.layers[1].bias.data[0] += 1e-4
    assert len({str(recipe) for recipe in (first, warmer, fingerprint(net))}) == 3


def test_a_functions_fingerprint_follows_its_code_and_all_that_it_refers_to(monkeypatch):
    def made(source, **names):
        exec(f"def teacher(images, questions, answers, by=1):\n    return {source}", names)
        return names["teacher"]

    net, other = Net().eval(), Net().eval()
    other.temperature = 3.0
    body = "net(images, questions)[:, : len(answers)] * by"
    teachers = [
        made(body, net=net),
        made(body, net=other),
        made(body.replace("*", "/"), net=net),
        partial(made(body, net=net), by=2),
        torch.no_grad()(made(body, net=net)),
        torch.no_grad()(made(body, net=other)),
    ]
    assert len({str(fingerprint(teacher)) for teacher in teachers}) == len(teachers)
    assert fingerprint(made(body, net=Net().eval(), unused=1)) == fingerprint(teachers[0])


def test_a_transformers_model_keeps_its_fingerprint_when_it_is_used_or_moved(task):
    import tiny_contrastive
    import transformers

    def teacher_in(folder):
        model = transformers.AutoModel.from_pretrained(folder)
        processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")

        def teacher(images, questions, answers):
            inputs = processor(text=answers, images=images, padding=True, return_tensors="pt")
            return model(**inputs).logits_per_image

        return teacher

    teacher = teacher_in(tiny_contrastive.save("clip", Path("clip").resolve()))
    first = cache_llm(read_task(task).rows, ANSWERS, teacher, "s.zarr").teacher["state"]
    assert fingerprint(teacher)["state"] == first
    assert fingerprint(teacher_in(Path("clip").rename("moved").resolve()))["state"] == first


@pytest.mark.slow
def test_workers_are_given_a_module_and_a_file(task, importable_helpers):
    def teacher(images, questions, answers):
        return scale * torch.tensor([[len(q) % len(a) for a in answers] for q in questions])

    rows, scale = read_task(task).rows, torch.tensor(0.5)
    for n, own in enumerate([teacher, REPOSITORY / "examples/teacher.py"]):
        alone = cache_llm(rows, ANSWERS, own, "alone.zarr", bank="first")
        shared = cache_llm(rows, ANSWERS, own, f"{n}.zarr", bank="second", workers=2)
        np.testing.assert_allclose(shared.read(alone.keys), alone.read(alone.keys), atol=1e-6)
    assert not list(Path("second").glob(".*.partial"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "needs a function `load()`"),
        ("def load(): return 3", "cannot be called"),
        ("import no_such_package", "No module named 'no_such_package'"),
        ("def load(): return lambda i, q, a: 1 / 0", 'own.py", line 1'),
        ("def load(): return lambda i, q, a: [[1.0]]", "one logit for each row and answer"),
        ("def load(): return lambda i, q, a: [[float('nan')] * len(a)] * len(i)", "not finite"),
    ],
)
def test_a_teacher_that_cannot_work_says_why(task, source, cause):
    Path("own.py").write_text(source)
    with pytest.raises(LogitbankError) as raised:
        cache_llm(read_task(task).rows, ANSWERS, "own.py", "s.zarr")
    assert cause in str(raised.value)


def test_a_teacher_that_is_left_to_chance_is_refused(task):
    net = Net()

    def teacher(images, questions, answers):
        return 100 * net(images, questions)[:, : len(answers)]

    with pytest.raises(LogitbankError, match="other scores each time"):
        cache_llm(read_task(task).rows, ANSWERS, teacher, "s.zarr")


def test_a_file_that_draws_its_weights_is_the_same_teacher_each_time(task):
    file, rows = REPOSITORY / "examples/teacher.py", read_task(task).rows[:2]
    first = find_teacher(file)
    torch.rand(1)
    assert fingerprint(file) == first.recipe
    as_on_a_worker = replace(first, made=None).load()
    assert np.array_equal(as_on_a_worker.score(rows, ANSWERS), first.load().score(rows, ANSWERS))
