"""The README and the manual, as a newcomer follows them, with the real models."""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import REPOSITORY, code_blocks, make_task, noise_image, read_csv
from PIL import Image
from projects import (
    cells_scored,
    commit_all,
    run,
    run_dvc,
    run_stages,
    set_params,
    shell,
    shrink,
    students_trained,
)
from videos import film

from logitbank.cache.store import Store


@pytest.mark.network
@pytest.mark.slow
def test_the_manuals_commands_run_on_real_smolvlm(capsys, monkeypatch):
    monkeypatch.setattr("logitbank.pipeline.lvlm.chat.LONG_TOKENS", 8)
    task = make_task(Path("kidney"), train=1, val=0, test=1)
    shutil.copy(task / "images/test-000.png", "frame.png")
    for line in code_blocks("docs/lvlm.md", "sh")[1].splitlines():
        _, *words = shlex.split(line)
        if words[0] in ("tune-lvlm", "train-grounding"):
            words += ["--epochs", 1]
        assert run(*words) == 0
    assert re.search(r"miou\W+[01]\.\d", capsys.readouterr().out) and Path("frame-box.png").exists()
    assert Store("tuned.zarr").teacher["adapter"]["kind"] == "vp-lora"


HOME = Path.home()
FEWER_FRAMES = """
_draw_task = draw_task

def draw_task(folder, domain, frames):
    _draw_task(folder, domain, frames | {"val": 1, "test": 16, UNLABELLED: 8})
"""


def test_the_readme_gets_a_newcomer_to_the_demo_and_to_their_own_data(
    checkout, tmp_path, monkeypatch
):
    demo, own_data, by_hand = code_blocks("README.md", "sh")[:3]
    # This environment stands in for the one that `make` would spend minutes installing again.
    monkeypatch.setenv("MAKEFLAGS", "PYTHON=false")
    (checkout / ".venv").mkdir()
    (checkout / ".venv/bin").symlink_to(sysconfig.get_path("scripts"))
    (checkout / ".venv/.installed").touch()
    with (checkout / "pipeline/data/demo.py").open("a") as source:
        source.write(FEWER_FRAMES)
    set_params(checkout, seeds=[0])
    commit_all(checkout)
    monkeypatch.setenv("PYTHONPATH", str(checkout / ".typing"))
    printed = shell(["bash", "-ec", demo], checkout)
    assert re.search(
        r"LMT\+\+[ ↓]+0\.\d{3}.*question only.*Synthetic demo data", printed, re.DOTALL
    )
    assert "Synthetic demo data" in (checkout / "results/report.html").read_text()
    summary = read_csv(checkout / "results/summary.csv")
    assert all(row["task"].startswith("synthetic") for row in summary)
    assert float(summary[0]["accuracy"]) > 0.6
    final = {row["method"]: row for row in read_csv(checkout / "results/tables/final.csv")}
    assert float(final["lmt-rehearse"]["mean"]) > float(final["question only"]["mean"]) + 0.15
    assert re.search(r"Did the teacher help.*LMT-transfer +LMT-self", printed, re.DOTALL)
    assert shell("git status --porcelain", checkout) == "?? dvc.lock\n"

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path(HOME, ".cache/huggingface"))))
    for n, name in enumerate(["kidney", "liver"]):
        make_task(tmp_path / "data" / name, n, train=2, test=1)
    shell(["bash", "-ec", own_data + by_hand], checkout)
    assert read_csv(tmp_path / "study/results/summary.csv")[-1]["task"] == "liver"

    example = code_blocks("docs/python.md", "python")[0]
    printed = shell([sys.executable, "-c", example], tmp_path / "study")
    assert re.search(r"kidney {'accuracy': \d.*liver {'accuracy': \d", printed, re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_leads_from_two_folders_to_a_table(
    tmp_path, monkeypatch, model_folder, capsys
):
    """With small models, and with our commands and DVC run in this process."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for n, name in enumerate(["kidney", "liver"]):
        make_task(tmp_path / "data" / name, n)
    *steps, asking = code_blocks("docs/tutorial.md", "sh")
    script = "".join(steps).replace("\\\n", "")
    printed = ""
    for line in script.splitlines():
        program, *words = map(os.path.expanduser, shlex.split(line))
        if program == "cd":
            monkeypatch.chdir(*words)
            shrink(Path(), encoder := str(model_folder("resnet")))
            set_params(teacher={"model": encoder, "fitted": {"grid": 2, "epochs": 2}})
        elif program in ("logitbank", "dvc"):
            assert (run if program == "logitbank" else run_dvc)(*words) == 0, line
        else:
            printed += shell(line)
    said = capsys.readouterr()
    assert students_trained(said.err) == [3, 3, 9, 9]
    checked, planned, _ = code_blocks("docs/tutorial.md", "text")
    assert checked in said.out
    for line in planned.splitlines():
        counts = line.partition(", about")[0].removesuffix(" on the CPU")
        # The teacher's name and accuracy are another model's here.
        assert re.sub(r".*%\)", "", counts).partition("These rows")[0] in said.out
    assert "\\toprule" in printed and "LMT-recall" in printed
    assert re.search(r"0\.\d+|\d%", shell(["bash", "-ec", asking]))


@pytest.mark.slow
def test_a_trained_project_leads_to_an_application(tmp_path, monkeypatch, model_folder, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = enumerate(["kidney", "liver"])
    kidney, liver = (make_task(tmp_path / "data" / name, n, train=12) for n, name in names)
    assert run("init", "study", "--task", kidney, "--task", liver, "--method", "lmt-recall") == 0
    monkeypatch.chdir("study")
    shrink(Path(), encoder := str(model_folder("resnet")))
    set_params(teacher={"model": encoder, "fitted": {"grid": 2, "epochs": 2}})
    run_stages()
    shutil.copy(liver / "images/train-000.png", "frame.png")
    film("case.mp4", 3 * [Image.open("frame.png")])
    capsys.readouterr()
    *commands, _ = code_blocks("docs/using.md", "sh")
    for line in "".join(commands).replace("\\\n", "").splitlines():
        program, *words = map(os.path.expanduser, shlex.split(line))
        if program == "logitbank":
            assert run(*words) == 0, line
        else:
            exported = json.loads(shell([sys.executable, *words]))
    printed = capsys.readouterr().out
    assert "work/step-2/models/lmt-recall/seed-0" in printed
    assert code_blocks("docs/using.md", "text")[0] in printed
    assert exported["answer"] and f"  {exported['answer']}\n" in printed
    assert len(read_csv(Path("case.csv"))) == 3 and read_csv(Path("answers.csv"))

    in_python, application = code_blocks("docs/using.md", "python")
    exec(in_python, {})
    camera = "from PIL import Image; camera = [(0, Image.open('frame.png'))]\n"
    said = shell([sys.executable, "-c", camera + application])
    assert said == capsys.readouterr().out == f"{exported['answer']}\n"


def anchors_of(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
    broken = []
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert len(pages) > 20 and broken == []


def lay_downloads(root):
    """VQA-RAD and VQA-Med in their published layouts, with a few images of noise."""
    for n in range(12):
        for name in ("vqa-rad", "vqa-med"):
            noise_image(root / name / f"images/synpic{n}.jpg", [len(name), n])
    asked = {"trainset": ("Is it a CT?", "Where is it?"), "testset": ("Is this a CT?", "Where?")}
    for name, (closed, open_) in asked.items():
        kinds = [(closed, ["yes", "no"], "CLOSED"), (open_, ["lung", "left lung"], "OPEN")]
        records = [
            {"image_name": f"synpic{n}.jpg", "question": question, "answer": answers[n % 2]}
            | {"answer_type": kind}
            for n in range(12)
            for question, answers, kind in kinds
        ]
        (root / f"vqa-rad/{name}.json").write_text(json.dumps(records))
    tested = []
    for c, kind in enumerate(["Modality", "Plane", "Organ", "Abnormality"], 1):
        lines = [f"synpic{n}|which {kind}?|{kind} {n % 2}" for n in range(12)]
        (root / f"vqa-med/C{c}_{kind}_train.txt").write_text("\n".join(lines[:8]))
        (root / f"vqa-med/C{c}_{kind}_val.txt").write_text("\n".join(lines[8:10]))
        tested += [line.replace("|", f"|{kind.lower()}|", 1) for line in lines[10:]]
    (root / "vqa-med/VQAMed2019_Test_Questions_w_Ref_Answers.txt").write_text("\n".join(tested))


@pytest.mark.slow
def test_a_download_leads_to_a_papers_tables(tmp_path, monkeypatch, model_folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    lay_downloads(tmp_path / "downloads")
    for line in "".join(code_blocks("docs/published.md", "sh")).replace("\\\n", "").splitlines():
        program, *words = map(os.path.expanduser, shlex.split(line))
        if program == "cd":
            monkeypatch.chdir(*words)
        elif words[0] == "init":
            assert run(*words, "--teacher", model_folder("idefics3")) == 0
            shrink(Path(words[1]), model_folder("resnet"))
        else:
            assert (run if program == "logitbank" else run_dvc)(*words) == 0, line
    rad, med = (read_csv(tmp_path / name / "results/tables/by-type.csv") for name in ("rad", "med"))
    assert {"vqa-rad: open (12)", "vqa-rad: closed (12)", "vqa-rad: all (24) sd"} <= set(rad[0])
    assert {"vqa-med: plane (2)", "vqa-med: all (6)"} <= set(med[0])
    assert read_csv(tmp_path / "rad-search/results/validation.csv")
    assert len(read_csv(tmp_path / "types/results/orders/tables/orders.csv")) == 3


def lay_daquar(root):
    """DAQUAR in its published layout: 20 images of noise to train on, and 4 to test."""
    names = [f"image{n}" for n in range(24)]
    lines = ["question,answer,image_id"]
    for n, name in enumerate(names):
        noise_image(root / f"images/{name}.png", [n])
        lines += [f"how many,{n % 12},{name}", f"what is it,{('bed', 'sofa')[n % 2]},{name}"]
    (root / "data.csv").write_text("\n".join(lines))
    (root / "train_images_list.txt").write_text("\n".join(names[:20]))
    (root / "test_images_list.txt").write_text("\n".join(names[20:]))


@pytest.mark.network
@pytest.mark.slow
def test_one_pass_of_a_vlm_teaches_with_few_labels_and_with_all(
    tmp_path, monkeypatch, model_folder, capsys
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOGITBANK_BANK", str(tmp_path / "bank"))
    lay_daquar(tmp_path / "downloads/daquar")
    script = "".join(code_blocks("docs/transfer.md", "sh")[1:]).replace("\\\n", "")
    script = script.replace("Salesforce/blip-vqa-base", str(model_folder("blip-vqa")))
    scored, taught = [], []
    for line in script.splitlines():
        program, *words = map(os.path.expanduser, shlex.split(line))
        if program == "logitbank":
            assert run(*words) == 0, line
            continue
        monkeypatch.chdir(words[1])
        small = {"student": {"width": 16}, "train": {"epochs": 1}, "seeds": [0]}
        set_params(features={"encoder": str(model_folder("resnet")), "grid": 2}, **small)
        run_stages()
        scored.append(cells_scored(capsys.readouterr().err))
        store = Store("work/step-1/train/transfer/transfer.zarr")
        taught.append((len(store.keys), len(store.labels)))
        assert read_csv(Path("results/tables/teacher-gain.csv"))
    images, rows = 24, 40
    assert taught == [(rows - 4, 14), (rows, 14)] and scored == [images + 10 * rows, 0]
