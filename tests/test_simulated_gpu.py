"""The simulated GPU catches what a real one would, and every stage runs on it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_contrastive
import torch
from helpers import REPOSITORY, alternating_rows, list_unlabelled, make_task, read_csv
from projects import RECALLING, REHEARSING, SMALL_HEADS, model, run, run_stages, set_params, shrink
from simulated_gpu import NAME, simulated_gpu

from logitbank.pipeline.methods import METHODS, TRANSFER
from logitbank.pipeline.runtime import kernels
from logitbank.pipeline.runtime.device import best_device
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.settings import STUDENT_KINDS
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm import answer_spans

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
MISTAKES = {
    "mixed operands": lambda on_gpu: on_gpu + torch.ones(2, 2),
    "a layer left behind": lambda on_gpu: torch.nn.Linear(2, 2)(on_gpu),
    "a view": lambda on_gpu: torch.cat([on_gpu.T[:1], torch.ones(1, 2)]),
    "indices on the GPU": lambda on_gpu: torch.ones(2)[on_gpu.long()],
    "a sum into the host's scalar": lambda on_gpu: torch.zeros(()).add_(on_gpu.sum()),
    "numpy": lambda on_gpu: on_gpu.detach().numpy(),
    "an array": lambda on_gpu: np.asarray(on_gpu.detach()),
    "a gradient": lambda on_gpu: (on_gpu.sum().backward(), on_gpu.grad.numpy()),
    "a CPU's kernel": lambda on_gpu: kernels.product(on_gpu, on_gpu),
}


@pytest.fixture
def gpu():
    with simulated_gpu() as simulated:
        yield simulated


@pytest.mark.parametrize("mistake", MISTAKES)
def test_it_catches_a_planted_mistake(gpu, mistake):
    on_gpu = torch.ones(2, 2).to("cuda").requires_grad_()
    assert (2 * on_gpu + torch.tensor(1.0)).detach().cpu().numpy().sum() == 12
    with pytest.raises((RuntimeError, TypeError), match=r"same device|CPU"):
        MISTAKES[mistake](on_gpu)


def test_it_catches_a_mistake_planted_in_a_scorer(gpu, model_folder, tmp_path, monkeypatch):
    teacher = VlmSpec.find(str(model_folder("idefics3"))).load()
    monkeypatch.setattr(answer_spans, "send", lambda values, _: torch.as_tensor(values))
    with pytest.raises(RuntimeError, match="same device"):
        teacher.score(alternating_rows(tmp_path, ["Where?"]), ["left", "no"])


def test_int8_goes_to_the_gpu_as_int8(gpu, model_folder):
    spec, sent = VlmSpec.find(str(model_folder("idefics3"))), []
    for precision in ("float32", "int8"):
        gpu.bytes_sent = 0
        model = replace(spec, precision=precision).stock().model
        sent.append(gpu.bytes_sent)
        assert gpu.bytes_sent == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    assert sent[1] < sent[0]


def test_cudnns_attention_is_off_only_while_we_compute(gpu):
    torch.backends.cuda.enable_cudnn_sdp(True)
    with borrowed_process():
        assert best_device().type == "cuda" and not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", tiny_contrastive.NAMES)
def test_a_contrastive_teacher_gives_the_cpus_scores(name, tmp_path):
    spec = find_teacher(tiny_contrastive.save(name, tmp_path / "model"))
    cells = alternating_rows(tmp_path, ["Where?"]), ["left", "no"]
    expected = spec.load().score(*cells)
    with simulated_gpu() as gpu:
        np.testing.assert_allclose(spec.load().score(*cells), expected, atol=2e-3)
        # On a CPU, which this really is, SigLIP 2 cannot resize its positions in bfloat16.
        if name != "siglip2":
            assert np.isfinite(replace(spec, precision="bfloat16").load().score(*cells)).all()
    assert gpu.operations > 10


@pytest.mark.slow
def test_every_stage_method_and_student_of_a_continual_project(
    gpu, model_folder, capsys, monkeypatch
):
    monkeypatch.setattr("logitbank.pipeline.training.inputs.WIDEST_SMALL", 0)
    for n, name in enumerate("ab"):
        list_unlabelled(make_task(Path(name), n, train=2, test=1), seed=n)
    teacher = str(model_folder("idefics3"))
    assert run("init", ".", "--task=a", "--task=b", "--teacher", teacher) == 0
    assert f"run on the GPU {NAME}" in capsys.readouterr().out
    shrink(Path(), model_folder("resnet"))
    heads = SMALL_HEADS | {"grid": 2, "epochs": 1}
    set_params(
        methods=list(METHODS),
        options={method.name: RECALLING for method in TRANSFER} | {"lmt-rehearse": REHEARSING},
        transfer={"teachers": [{"model": teacher, "fitted": heads}], "questions_per_frame": 2},
        features={"views": 1},
        train={"epochs": 1},
    )
    assert run("write-dvc") == 0 and run("plan") == 0
    run_stages()
    out, log = capsys.readouterr()
    assert all(f"on the GPU {NAME}" in text for text in (out, log)) and "the CPU" not in log
    assert len(read_csv(Path("results/summary.csv"))) == 3 * len(METHODS)
    for kind in STUDENT_KINDS[1:]:
        set_params(student={"kind": kind}, methods=["online-ewc"])
        assert run("write-dvc") == 0
        run_stages()
    assert run("ask", model("online-ewc", 2).folder, "a/images/test-000.png", "Where?") == 0


@pytest.mark.slow
def test_every_stage_of_an_lvlm_project(gpu, model_folder, capsys):
    given = "--task", make_task(Path("a"), train=2, test=1), "--teacher", model_folder("qwen3-vl")
    assert run("init", ".", "--preset", "lvlm", *given) == 0
    set_params(
        tuning={"epochs": 1, "rank": 2},
        features={"encoder": str(model_folder("dinov2")), "grid": 2},
        grounding={"epochs": 1, "width": 8},
    )
    run_stages()
    assert "the CPU" not in capsys.readouterr().err and Path("results/report.html").is_file()


@pytest.mark.slow
def test_the_agreement_tests_need_nothing_that_a_bare_gpu_host_lacks():
    lacking = ["zarr", "dvc", "dask", "distributed", "pydantic", "av", "pydicom", "ruamel"]
    arguments = [
        "--noconftest",
        "--disable-plugin-autoload",
        "tests/test_on_a_gpu.py",
        "-k",
        "idefics3 and float32",
    ]
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({lacking}));"
        f"import logitbank.pipeline.bench.suite; sys.exit(pytest.main({arguments}))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
