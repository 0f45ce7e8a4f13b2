"""Exports of every kind of student against `Model.ask`, and what `export` refuses."""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_backbones
import tiny_encoders
import torch
import transformers as hf
from helpers import REPOSITORY, code_blocks, contents, files_in, holding, make_task, needs_bfloat16
from PIL import Image
from projects import run, shell

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api import Model, Trainer, read_task
from logitbank.pipeline.bench.models import TINY
from logitbank.pipeline.export import networks
from logitbank.pipeline.runtime import onnx_graph
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.students.task_heads import Handover, TaskHead, TaskHeads

pytestmark = pytest.mark.slow
# Runs a file where nothing can be imported but Python's own modules and the three packages.
BARE = """
import runpy, sys
OWN = {"numpy", "PIL", "onnxruntime", "portable", "exported", *sys.stdlib_module_names}
class Others:
    def find_spec(name, *_):
        if name.partition(".")[0] not in OWN and not name.startswith("_"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Others)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
ASK_ALL = """
import json, sys
from exported.run import ExportedModel
model = ExportedModel("exported")
print(json.dumps([[a.record for a in model.ask(*pair)] for pair in json.loads(sys.argv[1])]))
"""


def bare(*arguments, **options):
    return shell([sys.executable, "-c", BARE, *map(str, arguments)], **options)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    return [read_task(make_task(root / name, n, train=8)) for n, name in enumerate("abc")]


@pytest.fixture(scope="module")
def train(tasks, model_folder, tmp_path_factory):
    def trained(method="ft", steps=1, student=None, features=None, **settings):
        root, model = tmp_path_factory.mktemp("student"), None
        trainer = Trainer(
            method,
            student={"width": 16} | ({} if "code" in settings else {"heads": 2}) | (student or {}),
            features={"encoder": str(model_folder("dinov2")), "grid": 3} | (features or {}),
            train={"epochs": 3, "rate": 0.01, "curves": False},
            options={"features": 256, "min_images": 2} if method == "lmt-recall" else {},
            bank=root / "bank",
            **settings,
        )
        for step, task in enumerate(tasks[:steps], 1):
            model = trainer.train_step(task, root / f"step-{step}", after=model)
        return model

    return trained


@pytest.fixture(scope="module")
def recalling(train):
    return train("lmt-recall", steps=3)


@pytest.fixture(scope="module")
def exported(recalling, tmp_path_factory):
    folder = tmp_path_factory.mktemp("an application") / "exported"
    assert run("export", recalling.folder, "--out", folder) == 0
    return folder


def assert_same(record, answer):
    assert (record["answer"], bool(record["abstained"])) == (answer.answer, bool(answer.abstained))
    assert record["probabilities"] == pytest.approx(answer.probabilities, abs=1e-4)


def assert_agrees(model, tasks, folder=Path("exported")):
    """On each task's own frames and questions, which the export's check of itself never sees."""
    pairs = [
        (str(row.path), [*{other.question for other in task.rows if other.image == row.image}])
        for task in tasks
        for row in (task.split("train")[0], task.split("test")[0])
    ]
    pairs.append((pairs[0][0], ["?", 90 * "is it "]))
    Path("ask.py").write_text(ASK_ALL)
    found = json.loads(bare(Path("ask.py").absolute(), json.dumps(pairs), cwd=folder.parent))
    for pair, records in zip(pairs, found, strict=True):
        for record, answer in zip(records, model.ask(*pair), strict=True):
            assert_same(record, answer)


def test_the_experts_and_the_analytic_head_answer_as_in_the_checkpoint(recalling, exported, tasks):
    assert_agrees(recalling, tasks, exported)


def test_an_expert_is_in_a_branch_that_can_be_skipped(exported):
    import onnx

    branches = [n for n in onnx.load(exported / "model.onnx").graph.node if n.op_type == "If"]
    kinds = [{node.op_type for one in n.attribute for node in one.g.node} for n in branches]
    assert sum("Softmax" in of_branch for of_branch in kinds) == 2


@pytest.mark.parametrize(
    ("kind", "text", "more"),
    [
        ("pooling-standardised", "siglip", {"tuned_blocks": 1}),
        ("light", "bert", {}),
        ("visualbert", None, {}),
        ("visualbert-resmlp", None, {}),
    ],
)
def test_every_student_with_text_encoders_and_tuned_blocks(train, tasks, kind, text, more):
    features = more | ({"text_encoder": tiny_encoders.save(text, Path(text))} if text else {})
    model = train("lmt-recall", steps=2, student={"kind": kind}, features=features)
    assert model.export("exported").difference < 1e-4
    assert Path("exported/portable/tokenizer.py").exists() == bool(text)
    assert_agrees(model, tasks)


def test_an_encoder_that_fits_its_positions_with_antialiasing(train):
    sizes = {"image_size": 280, "patch_size": 28, "initializer_range": 0.2}
    hf.AutoModel.from_config(hf.Dinov2WithRegistersConfig(**TINY, **sizes)).save_pretrained("dino")
    hf.ViTImageProcessorPil().save_pretrained("dino")
    assert train(features={"encoder": "dino", "size": 112}).export("exported").difference < 1e-4


def test_the_heads_of_earlier_releases(recalling, tasks, monkeypatch):
    def with_old_heads(checkpoint):
        torch.manual_seed(0)
        student = load_student(checkpoint)
        head, first = student.analytic, student.analytic.experts[0]
        columns, device = torch.arange(len(first.answers)), head.ridge.device
        ridges, experts = torch.randn(2, 64, 2), [copy.deepcopy(first), None]
        first.analytic = TaskHeads(
            [TaskHead(columns, columns[:2], ridges[n], experts[n]) for n in (0, 1)]
        )
        first.analytic.router.normal_()
        first.analytic.familiar.fill_(True)
        first.analytic.share.fill_(0.5)
        tensors = dict(head.named_buffers(recurse=False)) | {"router": torch.randn(64, 4) / 10}
        student.analytic = Handover(tensors, list(zip(head.records, head.experts, strict=True)))
        return student.to(device).eval()

    monkeypatch.setattr(networks, "load_student", with_old_heads)
    monkeypatch.setattr("logitbank.pipeline.students.factory.load_student", with_old_heads)
    model = Model(recalling.folder)
    model.export("exported")
    assert_agrees(model, tasks)


def test_a_student_and_an_encoder_of_ones_own(train, tasks):
    features = {"encoder": str(tiny_backbones.EXAMPLE)}
    model = train(student={"kind": "conv-gru"}, code=tiny_encoders.EXAMPLE, features=features)
    code = "--code", tiny_encoders.EXAMPLE, "--code", tiny_backbones.EXAMPLE
    assert run("export", model.folder, "--out", "exported", *code) == 0
    assert_agrees(model, tasks)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("seen = seen * len(questions[0])", "only the hashed words"),
        ("seen = seen * float(patches[0, 0, 0])", "by a probability of"),
        ("seen = seen * torch.ones(len(patches), 1)", "it fails with"),
    ],
)
def test_a_student_that_cannot_be_traced_is_refused_with_the_cause(train, line, cause):
    source, after = tiny_encoders.EXAMPLE.read_text(), "        pieces = hashed_words"
    Path("own.py").write_text(source.replace(after, f"        {line}\n{after}"))
    model = train(student={"kind": "conv-gru"}, code="own.py")
    with pytest.raises(LogitbankError, match=rf"(?s)cannot be exported.*{cause}.*of your own"):
        model.export("out/exported")
    assert not files_in(Path("out"))


def test_a_wrong_expert_is_noticed_and_the_earlier_export_stays(recalling, exported, monkeypatch):
    def without_expert(graph, is_wanted, costly, otherwise):
        return otherwise

    before = contents(shutil.copytree(exported, Path("exported")))
    monkeypatch.setattr(onnx_graph.WhereWanted, "symbolic", staticmethod(without_expert))
    with pytest.raises(LogitbankError, match="by a probability of"):
        recalling.export("exported")
    assert contents(Path("exported")) == before


@pytest.mark.parametrize("name", ["run.py", "model.json", "app.py", "portable/app.py"])
def test_a_folder_with_the_users_work_is_not_replaced(recalling, exported, name, capsys):
    (shutil.copytree(exported, Path("exported")) / name).write_text("# Mine.")
    assert run("export", recalling.folder, "--out", "exported") == 1
    assert "is not an export" in capsys.readouterr().err
    assert Path("exported", name).read_text() == "# Mine."


@pytest.mark.parametrize(("kind", "cause"), [("imported", "imported"), ("vlm-patches", "VLM's")])
def test_a_student_without_an_image_encoder_is_refused(recalling, kind, cause):
    checkpoint = Checkpoint(recalling.folder)
    checkpoint.about["features"]["encoder"]["kind"] = kind
    with pytest.raises(LogitbankError, match=cause):
        networks.Networks(checkpoint)


@needs_bfloat16
def test_a_student_of_mixed_features_is_exported_with_the_exact_ones(recalling):
    exact, mixed = Checkpoint(recalling.folder), Checkpoint(recalling.folder)
    mixed.about["features"]["encoder"]["precision"] = "mixed"
    images = [tiny_backbones.noise(0)]
    assert torch.equal(*(networks.Networks(one).encoder.encode(images) for one in (exact, mixed)))


def test_the_script_prints_a_line_for_each_question(recalling, exported, tasks):
    row, script = tasks[0].rows[0], exported / "run.py"
    questions = [row.question, "Is it raining on Mars?"]
    lines = bare(script, row.path, *questions).splitlines()
    for line, answer in zip(lines, recalling.ask(row.path, questions), strict=True):
        assert_same(json.loads(line), answer)
    assert json.loads(lines[1])["answer"] is None
    assert json.loads(bare(script, row.path, questions[1], "--no-abstain"))["answer"]
    assert bare(script, "--questions").splitlines() == list(recalling.questions) != []


def test_images_are_read_as_logitbank_reads_them_or_refused(recalling, exported, tasks):
    row, script = tasks[0].rows[0], exported / "run.py"
    image, exif = Image.open(row.path), Image.Exif()
    exif[0x0112] = 6
    image.save("turned.jpg", exif=exif)
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16).save("12-bit.png")
    image.putalpha(image.convert("L"))
    image.save("clear.png")
    names = [str(Path(name).absolute()) for name in ("turned.jpg", "12-bit.png", "clear.png")]
    Path("ask.py").write_text(ASK_ALL)
    asked = json.dumps([(name, [row.question]) for name in names])
    found = json.loads(bare(Path("ask.py").absolute(), asked, cwd=exported.parent))
    for name, (record,) in zip(names, found, strict=True):
        assert_same(record, recalling.ask(name, row.question))

    Path("scan.dcm").write_bytes(bytes(128) + b"DICM")
    for name, cause in {"scan.dcm": "needs the package pydicom", "gone.png": "is missing"}.items():
        said = bare(script, name, row.question, check=False)
        assert said.startswith(f"Error: the image {name} {cause}")
    assert "question is empty" in bare(script, row.path, " ", check=False)


def test_it_holds_no_path_and_no_trace_of_an_image(exported, tasks, tmp_path_factory):
    paths = map(str, (tmp_path_factory.getbasetemp(), REPOSITORY, sys.prefix))
    traces = [*paths, *(row.image_key for task in tasks for row in task.rows)]
    copy = shutil.copytree(exported, "copy", ignore=shutil.ignore_patterns("__pycache__"))
    assert holding([trace.encode() for trace in traces], copy) == []


def test_an_export_is_replaced_and_leaves_the_process_fit_for_dvc(recalling, exported, tasks):
    bare(shutil.copytree(exported, Path("exported")) / "run.py", "--questions")
    recalling.export("exported")
    assert "onnxruntime" not in sys.modules
    assert run("init", "project", "--task", tasks[0].folder) == 0


def test_the_manuals_application(exported, tasks):
    shutil.copytree(exported, "exported")
    Image.open(tasks[0].rows[0].path).save("frame.png")
    Path("app.py").write_text(code_blocks("docs/export.md", "python")[0])
    assert len(bare("app.py").splitlines()) > 1
