"""What a project has measured."""

from dataclasses import dataclass

import pandas as pd

SUMMARY = ["method", "seed", "step", "task", "accuracy", "macro_f1"]
WEIGHTS = ["method", "seed", "step", "alpha", "beta", "chi", "acc_past", "acc_llm", "imbalance"]
PREDICTIONS = ["method", "seed", "step", "task", "image", "question", "answer", "prediction"]
SYNTHETIC = "Synthetic demo data: these numbers say nothing about surgery."
FLOOR = "question only"


@dataclass(frozen=True)
class Results:
    methods: dict[str, str]  # and what each keeps from old tasks
    summary: pd.DataFrame
    validation: pd.DataFrame
    weights: pd.DataFrame
    predictions: pd.DataFrame  # also with each `row`'s number, its `frame` and the `floor`'s guess
    floors: pd.DataFrame  # tasks × scores
    forward: pd.DataFrame  # method, seed, and a task's accuracy `before` its step and `untrained`
    teacher: pd.DataFrame  # step, task, cells, accuracy, seconds, and the `passes` that read it
    answer_counts: dict[str, int]
    synthetic: bool
    dropped: list[str]  # tasks whose test rows were retired

    @property
    def notices(self) -> list[str]:
        """What a reader must know before reading any number."""
        notices = [SYNTHETIC] * self.synthetic
        if self.summary.empty:
            notices.append("No task has test rows, so there are no scores.")
        elif gone := [task for task in self.dropped if task not in self.tasks_at(self.last_step)]:
            notices.append(
                f"Later steps leave out {', '.join(gone)}, whose test rows are retired, "
                "so their means and forgetting cover fewer tasks."
            )
        return notices

    @property
    def last_step(self) -> int:
        return int(self.summary.step.max())

    @property
    def taught(self) -> pd.DataFrame:
        """The weights of the runs that had a teacher."""
        return self.weights[self.weights.beta + self.weights.chi > 0]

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
        return pd.Series({step: self.floors[score][self.tasks_at(step)].mean() for step in steps})
