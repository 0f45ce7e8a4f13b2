"""What a project has measured, and the measures of continual learning that follow from it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from logitbank.pipeline.report.splits import Splits, overlap_notices
from logitbank.pipeline.report.table import MethodName

SUMMARY = ["method", "seed", "step", "task", "accuracy", "macro_f1"]
WEIGHTS = ["method", "seed", "step", "alpha", "beta", "chi", "acc_past", "acc_llm", "imbalance"]
PREDICTIONS = [
    *("method", "seed", "step", "task", "image", "question", "answer", "prediction"),
    *("row_id", "type", "probability", "answer_probability"),
]
BESIDE_PREDICTIONS = ["row", "group", "frame", "floor_is_right", "abstained", "yes_probability"]
# Each measure's name in a table.
SCORES = {"accuracy": "accuracy", "macro_f1": "macro F1"}
EVERY_SCORE = SCORES | {"balanced_accuracy": "balanced accuracy", "token_f1": "token F1"}
# `type` is empty in the line for all of a task's rows.
MEASURES = ["method", "seed", "step", "task", "split", "type", "rows", *EVERY_SCORE]
EPOCHS = ["method", "seed", "step", "epoch", "series", "value"]
BOXES = ["method", "seed", "step", "task", "miou"]
LABELS = ["method", "seed", "step", "task", "split", "mean_ap"]
OVER_SEEDS = "Mean ± standard deviation over seeds."
VALIDATION = "validation accuracy"
TEACHER_TESTS = ["role", "name", "task", "accuracy", "macro_f1", "seconds_a_row"]
SYNTHETIC = "Synthetic demo data: these numbers say nothing about surgery."
FLOOR = "question only"
# As papers write them. Any other method is shown by its key, unless params.yaml names it.
DISPLAY_NAMES = {
    **{"ft": "FT", "er": "ER", "der++": "DER++", "lwf": "LwF", "joint": "Joint"},
    **{"online-ewc": "Online EWC", "ewc++": "EWC++", "lmt": "LMT", "lmt++": "LMT++"},
    **{f"lmt-{kind}": f"LMT-{kind}" for kind in ("rehearse", "recall", "transfer", "self")},
    "no-transfer": "No transfer",
    "rehearse-no-llm": "LMT-rehearse, no LLM",
    "rehearse-uniform": "LMT-rehearse, uniform LLM",
    "ds-only": "LMT++, domain shift only",
    "di-only": "LMT++, imbalance only",
    "fixed-weights": "LMT++, fixed weights",
    "no-llm": "LMT++, no LLM",
    "uniform-llm": "LMT++, uniform LLM",
}


class Run(NamedTuple):
    method: str
    seed: int


@dataclass(frozen=True)
class TeacherScores:
    """A teacher's scores on one task's test rows."""

    accuracy: float
    macro_f1: float
    seconds_a_row: float | None = None


@dataclass(frozen=True, kw_only=True)
class TeacherRecord:
    """A frozen teacher at one step."""

    step: int
    task: str
    name: str
    role: str  # "teacher" or "transfer teacher"
    accuracy: float
    split: str  # that the accuracy was measured on
    cells: int
    seconds: float | None  # that scoring them took
    epochs_served: int
    test: TeacherScores | None = None
    # The first of a step's several teachers also has the scores of their mixture.
    together: TeacherScores | None = None


@dataclass(frozen=True)
class SplitSize:
    rows: int
    images: int
    groups: int


@dataclass(frozen=True)
class RareAnswers:
    """A task's training rows, and those whose answer the method's analytic head leaves out."""

    method: str
    rows: int
    rare_answer_rows: int


@dataclass(frozen=True)
class Results:
    """All that a continual-learning project has measured, which its report is made from."""

    methods: dict[str, str]  # those with scores at the last step, and what each keeps of old tasks
    measures: pd.DataFrame
    floor_measures: pd.DataFrame  # the same, without `method` and `seed`
    weights: pd.DataFrame
    predictions: pd.DataFrame  # with the columns BESIDE_PREDICTIONS too
    # method, seed, a task's accuracy `before` its step, and a `blind` guess's
    forward: pd.DataFrame
    teachers: list[TeacherRecord]
    answer_counts: dict[str, int]
    synthetic: bool
    splits: Splits  # of every task, in the order of the steps
    groups_unknown: list[str]  # tasks that were prepared before groups were recorded
    has_untested_teacher: bool = False
    keeps_best_epoch: bool = False
    display_names: Mapping[str, str] = field(default_factory=dict)  # the user's, by method
    keeping_rows: Collection[str] = ()  # the methods that are not exemplar-free
    # By method, the bytes that it needs to go on after the last step, where they were measured.
    kept_bytes: Mapping[str, int] = field(default_factory=dict)
    controls: dict[str, list[str]] = field(default_factory=dict)  # of each method that is taught
    # Controls that were frozen with other options than their method's, each with that method.
    unmatched_controls: dict[str, str] = field(default_factory=dict)
    # By method, the seconds that a question takes its student, the encoders included.
    costs: dict[str, float] = field(default_factory=dict)
    rare_answers: dict[str, RareAnswers] = field(default_factory=dict)  # by task
    # The methods that stopped at a retirement, each with its last step.
    stopped: dict[str, int] = field(default_factory=dict)
    epochs: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=EPOCHS))
    boxes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=BOXES))
    # Of the tasks that have labels. The floor's lines have FLOOR as their method.
    labels: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=LABELS))
    # The training rows of each question that test rows ask.
    question_counts: Mapping[str, int] = field(default_factory=dict)
    # The most training rows in which one question has each answer, which are as many images.
    answer_images: Mapping[str, int] = field(default_factory=dict)
    # The last step's students, from the project's folder. A stopped method has none.
    checkpoints: Mapping[Run, str] = field(default_factory=dict)
    sizes: dict[str, dict[str, SplitSize]] = field(default_factory=dict)  # by task and split
    devices: list[str] = field(default_factory=list)  # that the students were trained on
    set_up: dict[str, str] = field(default_factory=dict)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return _whole_tasks(self.measures, "test")[SUMMARY]

    @cached_property
    def validation(self) -> pd.DataFrame:
        return _whole_tasks(self.measures, "val")[SUMMARY]

    @cached_property
    def teacher_tests(self) -> pd.DataFrame:
        """Each teacher's test scores, and after them those of a step's teachers together."""
        tested = [(teacher, teacher.test) for teacher in self.teachers if teacher.test]
        lines = [(t.role, t.name, t.task, *astuple(scores)) for t, scores in tested]
        for first in self.teachers:
            if first.together:
                at = first.step, first.role
                costs = [scores.seconds_a_row for t, scores in tested if (t.step, t.role) == at]
                cost = None if None in costs else sum(filter(None, costs))
                mixed = first.together.accuracy, first.together.macro_f1, cost
                lines.append((first.role, "all together", first.task, *mixed))
        return pd.DataFrame(lines, columns=TEACHER_TESTS)

    @property
    def every_method(self) -> list[str]:
        return self.in_table_order(dict.fromkeys([*self.methods, *self.stopped]))

    def display_name(self, method: str) -> str:
        """A name of the user's that another line of the tables has too is followed by the key."""
        if not (given := self.display_names.get(method)):
            return DISPLAY_NAMES.get(method, method)
        others = {*self.methods, *self.stopped, FLOOR} - set(self.display_names)
        is_taken = given in (DISPLAY_NAMES.get(other, other) for other in others)
        return f"{given} ({method})" if is_taken else given

    def named(self, method: str) -> MethodName:
        marks = method in self.keeping_rows, method in self.below_floor
        return MethodName(method, self.display_name(method), *marks)

    def in_table_order(self, methods: Iterable[str]) -> list[str]:
        """The exemplar-free methods, and then those that keep rows."""
        return sorted(methods, key=lambda method: method in self.keeping_rows)

    def contenders(self, methods: Iterable[str]) -> list[str]:
        """Those that may be called the best: the exemplar-free ones, if there are any."""
        methods = list(methods)
        return [method for method in methods if method not in self.keeping_rows] or methods

    @cached_property
    def chosen(self) -> Run | None:
        """The student to use: the best seed of the best method, both by validation accuracy."""
        if (last := self.after_last_task["val"]).empty:
            return next(iter(self.checkpoints)) if len(self.checkpoints) == 1 else None
        runs = last.groupby(["method", "seed"], sort=False).accuracy.mean()
        methods = self.contenders(run.method for run in self.checkpoints)
        best = max(methods, key=lambda method: runs.loc[[method]].mean())
        return max((run for run in self.checkpoints if run.method == best), key=runs.__getitem__)

    @property
    def shown_run(self) -> Run:
        """The run whose errors the report shows."""
        return self.chosen or next(iter(self.checkpoints))

    def name_of_run(self, run: Run) -> str:
        has_seeds = len({other.seed for other in self.checkpoints}) > 1
        return self.display_name(run.method) + (f" (seed {run.seed})" if has_seeds else "")

    @cached_property
    def below_floor(self) -> set[str]:
        """The methods whose mean test accuracy, at the last step that they have, is under it."""
        means = self.averages("accuracy").groupby(["method", "step"]).mean().reset_index()
        ends = means.groupby("method").last()
        floors = ends.step.map(self.floor_by_step("accuracy"))
        return set(ends.index[is_below(ends.accuracy, floors)])

    def floors(self, step: int, split: str = "test") -> pd.DataFrame:
        """The floor's scores at a step, as tasks × measures."""
        floors = _whole_tasks(self.floor_measures, split)
        return floors[floors.step == step].set_index("task")

    @property
    def notices(self) -> list[str]:
        """What a reader must know before reading any number."""
        notices = [SYNTHETIC] if self.synthetic else []
        notices += overlap_notices(self.splits)
        if self.summary.empty:
            return [*notices, "No task has test rows, so there are no scores."]
        if untested := [task for task in self.splits if task not in set(self.summary.task)]:
            notices.append(f"Every mean leaves out {', '.join(untested)}, for lack of test rows.")
        left_out = set(self.summary.task) - set(self.tasks_at(len(self.splits)))
        if gone := [task for task in self.splits if task in left_out]:
            notices.append(
                f"Later steps leave out {', '.join(gone)}, whose test rows are retired, "
                "so their means and forgetting cover fewer tasks."
            )
        for method, step in self.stopped.items():
            if method not in self.methods:
                notices.append(f"{method} needs retired rows, and has no scores after step {step}.")
        if self.keeps_best_epoch:
            notices.append(
                "Each step's epoch was chosen on the validation rows of all tasks so far, so the "
                "validation scores are too high, and every method has read those old rows."
            )
        notices += [
            f"{control} has other settings than {method}, so it is no control here."
            for control, method in self.unmatched_controls.items()
        ]
        if self.last_step < len(self.splits):
            notices.append(
                f"No test rows are left after step {self.last_step} of {len(self.splits)}, "
                "so “final” means that step."
            )
        return notices

    @property
    def short_notice(self) -> str:
        """A few words of warning for plots. None is the user's, as DVC pastes it into a script."""
        doubts = {
            "synthetic data": self.synthetic,
            "splits overlap": overlap_notices(self.splits),
            "some tasks left out": set(self.splits) - set(self.tasks_at(len(self.splits))),
        }
        return "; ".join(doubt for doubt, applies in doubts.items() if applies)

    @property
    def metrics_notices(self) -> list[str]:
        """Why metrics.json lacks a mean, where it does."""
        return [
            f"metrics.json has no {split}_accuracy or {split}_macro_f1, as the last step has no "
            f"{split} scores of {', '.join(lacking)}. It lists any other task's under its name."
            for split, scores in self.after_last_task.items()
            if (lacking := [task for task in self.splits if task not in set(scores.task)])
        ]

    @property
    def predictions_notice(self) -> str:
        """A note for tables made from predictions, if some scored test rows have been retired."""
        left = list(self.last_predictions.task.unique())
        if left == self.tasks_at(self.last_step):
            return ""
        return f"It covers only the tasks whose test rows remain: {', '.join(left)}."

    @property
    def after_last_task(self) -> dict[str, pd.DataFrame]:
        """Each split's scores. Validation is first, as it is the one to choose by."""
        scores = {"val": self.validation, "test": self.summary}
        return {split: lines[lines.step == len(self.splits)] for split, lines in scores.items()}

    @property
    def last_step(self) -> int:
        """The last step that has test scores."""
        return int(self.summary.step.max())

    @cached_property
    def last_predictions(self) -> pd.DataFrame:
        """Those of `last_step`, with a column for whether each is `right`."""
        last = self.predictions[self.predictions.step == self.summary.step.max()]
        return last.assign(right=last.answer == last.prediction)

    @property
    def taught(self) -> pd.DataFrame:
        """The weights of the runs that had a teacher."""
        return self.weights[self.weights.beta + self.weights.chi > 0]

    @property
    def compared(self) -> list[str]:
        """The methods that a frozen teacher teaches, each with those of its controls that ran."""
        named = [name for method, others in self.controls.items() for name in (method, *others)]
        return [name for name in dict.fromkeys(named) if name in self.methods]

    def tasks_at(self, step: int) -> list[str]:
        return list(self.summary.task[self.summary.step == step].unique())

    def averages(self, score: str) -> "pd.Series[float]":
        """The mean over the tasks so far, by method, seed and step."""
        return self.summary.groupby(["method", "seed", "step"], sort=False)[score].mean()

    def final(self, score: str) -> "pd.Series[float]":
        """The last step's average, by method and seed."""
        return self.averages(score).xs(self.last_step, level="step")

    def floor_by_step(self, score: str) -> "pd.Series[float]":
        steps = self.summary.step.unique()
        return pd.Series({step: self.floors(step)[score].mean() for step in steps})


def is_below(accuracy: "pd.Series[float]", floor: "pd.Series[float] | float") -> "pd.Series[bool]":
    """Whether each is lower by more than the rounding of a mean."""
    return accuracy < floor - 1e-9


def continual_measures(matrix: pd.DataFrame) -> dict[str, float]:
    """The averages, forgetting and backward transfer of one run, from its steps × tasks.

    A cell is empty before its task, or after the task was retired.
    """
    averages, last = matrix.mean(axis=1), matrix.iloc[-1]
    earlier = matrix.iloc[:-1]
    when_learnt = earlier.bfill().iloc[0] if len(earlier) else last * math.nan
    return {
        "final": float(averages.iloc[-1]),
        "incremental": float(averages.mean()),
        "forgetting": float((earlier.max() - last).mean()),
        "backward": float((last - when_learnt).mean()),
    }


def _whole_tasks(measures: pd.DataFrame, split: str) -> pd.DataFrame:
    return measures[(measures.split == split) & (measures.type == "")].reset_index(drop=True)
