"""`review`."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from helpers import noise_image, read_csv
from projects import prepare, run, set_params, shell, step_of

from logitbank.cache.files import read_json
from logitbank.pipeline.report.review import Mistake, Review, TaskReview
from logitbank.stages.continual.held_out import teacher_answers
from logitbank.stages.continual.review import reviewed

PAGE = Path("work/review.html")


def test_the_page_has_the_mistakes_that_the_results_count(project, capsys):
    wrong = [
        (line["task"], line["image"], line["question"], line["answer"], line["prediction"])
        for line in read_csv(Path("results/predictions.csv"))
        if (line["method"], line["step"]) == ("lmt++", "3") and line["answer"] != line["prediction"]
    ]
    found = [
        (task.name, one.row.image, one.row.question, one.row.answer, one.prediction)
        for task in reviewed(step_of(3), "test", None, None).tasks
        for one in task.mistakes
    ]
    assert found == wrong and run("review") == run("review") == 0
    assert "a: No teacher is cached" in capsys.readouterr().out
    page = PAGE.read_text()
    assert page.count("<section>") == len(wrong) and "not cached" not in page
    assert page.count("data:image/jpeg") == len({line[:2] for line in wrong})
    question, command = re.search(r"(?s)<h2>(.*?)</h2>.*?<code>(.*?)</code>", page).groups()
    assert run(*shlex.split(html.unescape(command))[1:]) == 0
    assert question in " ".join(capsys.readouterr().out.split())


def test_teachers_answer_as_the_report_scored_them(taught):
    step = step_of(2)
    rows, recorded = step.rows("test"), read_json(step.transfer_file)
    records = [recorded, *recorded["others"]]
    teachers = [t for t in teacher_answers(step, rows) if "transfer teacher" in t.name]
    accuracies = [fmean(t.best(row) == row.answer for row in rows) for t in teachers]
    assert accuracies == [record["test"]["accuracy"] for record in records]
    mixed = teacher_answers(step, [rows[0], step.rows("val")[0]])[-1]
    assert [*mixed.logits] == [rows[0].key] and "to some of these rows" in mixed.gap


def test_what_is_not_there_is_said_and_never_guessed(project, capsys):
    mistake = reviewed(step_of(3), "val", None, None).tasks[1].mistakes[0]
    noise_image(mistake.row.path, 99)
    assert run("review", "--split", "val") == 0
    assert "b: idefics3 has no cached answers" in capsys.readouterr().out
    assert "not cached" in PAGE.read_text() and PAGE.read_text().count("has changed.") == 1
    set_params(seeds=[0, 1])
    assert run("review", "--seed", 1) == 1 and "not yet evaluated" in capsys.readouterr().err
    prepare(3, lambda row: replace(row, split="test") if row.split == "val" else row)
    assert run("review") == 1 and "c has changed since" in capsys.readouterr().err


def test_it_is_never_written_where_git_takes_it_or_over_another_file(project, capsys):
    Path("mine.html").write_text("mine")
    with Path(".gitignore").open("a") as lines:
        lines.write("!/docs/**\n")
    for out in ("mine.html", "results/report.html", "page.py", "docs/new/page.html"):
        assert run("review", "--out", out) == 1
    assert "Git would take docs/new/page.html" in capsys.readouterr().err
    assert Path("mine.html").read_text() == "mine" and not Path("docs").exists()
    assert run("review", "--out", "results/tables/page.html") == 0
    assert "page.html" not in shell("git status --porcelain --untracked-files=all")


def test_users_text_stays_text(project):
    text = """</option><script>alert("&amp;'")</script>"""
    row = replace(step_of(1).rows("test")[0], image=text, question=text, answer=text)
    mistake = Mistake(row, text, 0.5, True, {text: text}, text)
    page = Review(text, "test", [TaskReview(text, [row], [mistake], [text])], [text]).page()
    assert page.count("<script>") == 1 and f"<h2>{text}</h2>" in html.unescape(page)
    assert "probability 0.50, but it abstains" in page
