"""The findings, the errors by question and the calibration, from results with known answers."""

import math
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.report import calibration, questions
from logitbank.pipeline.report.continual import continual_report
from logitbank.pipeline.report.findings import findings
from logitbank.pipeline.report.results import (
    EVERY_SCORE,
    WEIGHTS,
    Results,
    Run,
    TeacherRecord,
)

HOOK, ROWS = "Is the <b>hook</b> there?", 40
TEACHER = TeacherRecord(
    **{"step": 1, "task": "a", "name": "t", "role": "teacher", "accuracy": 0.5, "split": "train"},
    **{"cells": 1, "seconds": None, "epochs_served": 1},
)


def study(test, val=None, seeds=(0, 1), floor=0.5, **more):
    """One task, whose last 6 rows are `yes`. A method with accuracy 0.5 has the first 20 right."""
    where = {"step": 1, "task": "a", "type": ""}
    splits = {split: scores for split, scores in {"test": test, "val": val}.items() if scores}
    runs, truth = list(product(test, seeds)), ["no"] * (ROWS - 6) + ["yes"] * 6

    def line(split, accuracy):
        return where | {"split": split, "rows": ROWS} | dict.fromkeys(EVERY_SCORE, accuracy)

    measures = [
        {"method": method, "seed": seed} | line(split, scores.get((method, seed), scores[method]))
        for (split, scores), (method, seed) in product(splits.items(), runs)
    ]
    predictions = [
        {"method": method, "seed": seed, **where, "question": HOOK, "answer": answer}
        | {"prediction": answer if n < ROWS * test[method] else {"no": "yes", "yes": "no"}[answer]}
        | {"row": n, "row_id": n, "image": n, "frame": n, "group": "", "floor_is_right": True}
        | {"probability": 0.9, "answer_probability": 0.9, "abstained": float(n < 2)}
        | {"yes_probability": math.nan}
        for (method, seed), (n, answer) in product(runs, enumerate(truth))
    ]
    results = Results(
        methods=dict.fromkeys(test, "nothing"),
        measures=pd.DataFrame(measures),
        floor_measures=pd.DataFrame([line(split, floor) for split in splits]),
        weights=pd.DataFrame(columns=WEIGHTS),
        predictions=pd.DataFrame(predictions),
        forward=pd.DataFrame(columns=["method", "seed", "before", "blind"]),
        teachers=[],
        answer_counts={"yes": 9, "no": 90},
        question_counts={HOOK: 99},
        answer_images={"yes": 9, "no": 90},
        checkpoints={Run(*run): "models/{}/seed-{}".format(*run) for run in runs},
        synthetic=False,
        splits={"a": SplitRecord()},
        groups_unknown=[],
    )
    return replace(results, **more)


@pytest.mark.parametrize(
    ("second", "more", "said"),
    [
        (0.25, {}, "is 0.600 above FT, which is a clear difference."),
        (0.25, {"groups_unknown": ["a"]}, "a clear difference on these test videos only."),
        (0.825, {}, "is 0.025 above FT, which may be luck."),
        (0.25, {"seeds": [0]}, "is 0.600 above FT, but one seed cannot show whether that is luck."),
        (0.85, {}, "is level with FT."),
    ],
)
def test_a_lead_is_clear_only_if_its_interval_says_so(second, more, said):
    text = findings(study({"lwf": 0.85, "ft": second, "lmt": 0.1}, **more))["Accuracy"]
    assert text.startswith("LwF has the highest final test accuracy: 0.850, on a. It is")
    assert text.endswith(said)


def test_a_method_that_keeps_rows_neither_wins_nor_is_chosen():
    scores = {"joint": 1, "ft": 0.75}
    found = findings(study(scores, scores, keeping_rows={"joint"}))
    assert found["Accuracy"] == (
        "FT has a final test accuracy of 0.750, on a. Joint, which keeps old rows, has 1.000."
    )
    assert "models/ft/seed-0" in found["Student to use"]
    alone = findings(study({"joint": 1}, seeds=[0], keeping_rows={"joint"}))
    assert alone["Student to use"].startswith("Joint, the only one, is in models/joint/seed-0.")


def test_the_student_is_chosen_on_validation_rows_alone():
    test, val = {"lwf": 1, "ft": 0.25}, {"lwf": 0.1, ("lwf", 0): 0.5, "ft": 0.35, ("ft", 1): 0.4}
    assert findings(study(test, val))["Student to use"] == (
        "FT (seed 1), chosen on validation rows, is in models/ft/seed-1. Its validation accuracy "
        "is 0.400, below the 0.500 of a guess with no image. It abstains on 2 of 40 test rows, and "
        "its calibration error is 0.650."
    )
    assert findings(study(test))["Student to use"].startswith("None is recommended")


@pytest.mark.parametrize(
    ("controls", "said"),
    [
        ({"no-llm": 0.1, "uniform-llm": 0.25}, "helped LMT++: it is 0.250 above LMT++, uniform"),
        ({"no-llm": 0.1, "uniform-llm": 0.5}, "It is not shown that the teacher helped LMT++"),
        ({"no-llm": 1}, "The teacher harmed LMT++: it is 0.500 below"),
        ({"ft": 0.1}, "Whether the teacher helped LMT++ is not measured"),
    ],
)
def test_the_teacher_must_beat_the_best_control(controls, said):
    results = study({"lmt++": 0.5, **controls}, controls={"lmt++": ["no-llm", "uniform-llm"]})
    assert findings(results)["Teacher"].startswith("No student here has learnt")
    assert said in findings(replace(results, teachers=[TEACHER]))["Teacher"]


def test_the_methods_below_the_floor_are_named():
    results = study({"lwf": 0.5, "ft": 0.25, "lmt": 0.1})
    assert findings(results)["Floor"].endswith("scores 0.500. FT and LMT end below that.")
    assert findings(study({"lwf": 0.5}))["Floor"].endswith("No method ends below that.")


def page_of(results):
    continual_report(results).write(Path("results"))
    return re.sub('"data:[^"]*"', "", Path("results/report.html").read_text())


def test_an_answer_that_a_good_accuracy_hides_is_pointed_out():
    results = study({"ft": 0.85})
    assert findings(results)["Weak spot"].endswith(
        "has a test accuracy of 0.850, but finds the answer “yes” in 0 of 6 rows."
    )
    page = page_of(results)
    assert "yes: 0 of 6" in page and "&lt;b&gt;hook" in page and "<b>hook" not in page
    assert "Weak spot" not in findings(study({"ft": 0.95}))


def test_free_text_is_pooled_and_no_rare_text_is_quoted():
    results, random = study({"ft": 0.85}, seeds=[0]), np.random.default_rng(0)
    lines = results.predictions.sample(3000, replace=True, random_state=0, ignore_index=True)
    common = {f"common {n}": 5 for n in range(100)}
    lines = lines.assign(row=lines.index, frame=lines.index)
    lines["question"] = [f"common {n % 100}" if n < 1000 else f"secret {n}" for n in lines.index]
    lines["answer"], lines["prediction"] = random.choice([*common, "secret"], (2, len(lines)))
    # Often trained on but asked of one test image, and the reverse.
    lines.loc[1000:1009, ["question", "frame"]] = "secret of one image", 1000
    lines.loc[1010:1019, "question"] = "secret of the test rows"
    counts = common | {"secret": 4, "secret of one image": 50, "secret of the test rows": 4}
    page = page_of(
        replace(results, predictions=lines, question_counts=counts, answer_images=counts)
    )
    quoting = [f.name for f in Path("results").rglob("*.*") if b"secret" in f.read_bytes()]
    assert quoting == ["predictions.csv"]
    assert page.count('class="question"') == questions.QUESTIONS_SHOWN + 1 and len(page) < 150_000
    recall, confusion = (pd.read_csv(f"results/{name}.csv") for name in ("recall", "confusion"))
    assert recall.rows.sum() == confusion.rows.sum() == 3000
    assert recall.found.sum() == (lines.answer == lines.prediction).sum()
    asked, names = lines[lines.question == "common 7"], [*common, "secret"]
    for line in confusion[confusion.question == "common 7"].itertuples():
        at = (names.index(n) if n in names else -1 for n in (line.answer, line.prediction))
        assert line.rows == confusion_matrix(asked.answer, asked.prediction, labels=names)[*at]


def test_the_reliability_is_scikit_learns():
    random = np.random.default_rng(0)
    chances = np.append(random.random(500), [1.0, 0.2])
    lines = pd.DataFrame({"probability": chances, "right": random.random(502) < chances**2})
    accuracy, probability = calibration_curve(lines.right, chances, n_bins=calibration.BINS)
    bins = calibration.reliability(lines)
    assert [*bins.accuracy, *bins.probability] == pytest.approx([*accuracy, *probability])
    error = bins.rows @ abs(accuracy - probability) / 502
    assert calibration.calibration_error(lines) == pytest.approx(error)


def test_tied_rows_are_answered_together_and_an_abstention_never():
    lines = {"probability": [0.6, 0.9, 0.9, 1.0], "right": [True, True, False, False]}
    curve = calibration.accuracy_by_share(pd.DataFrame(lines | {"abstained": [0, 0, 0, 1]}))
    assert curve.to_numpy().tolist() == [[0.5, 0.5], [0.75, 2 / 3]]


@pytest.mark.parametrize("lacking", [["abstained"], ["abstained", "probability"]])
def test_older_records_give_what_they_can(lacking):
    results = study({"ft": 0.85}, seeds=[0])
    assert "Share of test rows abstained on" in page_of(results)
    older = results.predictions.assign(**dict.fromkeys(lacking, math.nan))
    page = page_of(replace(results, predictions=older))
    assert "abstained on" not in page and "It abstains" not in page and "nan" not in page
    assert ("Calibration error" in page) == ("probability" not in lacking)


def test_a_student_that_always_abstains_still_has_a_report():
    results = study({"ft": 0.85}, seeds=[0])
    always = replace(results, predictions=results.predictions.assign(abstained=1.0))
    assert "abstains on 40 of 40" in page_of(always)


def test_the_findings_claim_nothing_of_test_rows_that_are_gone():
    results = study({"lwf": 0.85, "ft": 0.25}, {"lwf": 0.7, "ft": 0.8})
    retired = replace(results, predictions=results.predictions[:0])
    assert findings(retired)["Accuracy"].endswith("0.850, on a.")
    assert "Weak spot" not in page_of(retired)
    untested = replace(retired, measures=results.measures.query("split == 'val'"))
    assert list(findings(untested)) == ["Student to use"] and "models/ft" in page_of(untested)
