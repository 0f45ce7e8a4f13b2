"""What a project has measured, as tables."""

from dataclasses import dataclass

import pandas as pd

SUMMARY = ["method", "seed", "step", "task", "accuracy", "macro_f1"]
WEIGHTS = ["method", "seed", "step", "alpha", "beta", "chi", "acc_past", "acc_llm", "imbalance"]
PREDICTIONS = ["method", "seed", "step", "task", "image", "question", "answer", "prediction"]
SYNTHETIC = "Synthetic demo data: these numbers say nothing about surgery."


@dataclass(frozen=True)
class Results:
    summary: pd.DataFrame
    validation: pd.DataFrame
    weights: pd.DataFrame
    predictions: pd.DataFrame
    floors: dict[str, float]
    synthetic: bool

    def by_step(self, score: str) -> pd.DataFrame:
        """The mean over tasks so far and over seeds: steps × methods."""
        means = self.summary.groupby(["step", "method"], sort=False)[score].mean()
        return means.unstack("method", sort=False)

    def final(self, score: str) -> pd.DataFrame:
        """After the last step, the mean over seeds: methods × tasks."""
        last = self.summary[self.summary.step == self.summary.step.max()]
        return last.groupby(["method", "task"], sort=False)[score].mean().unstack(sort=False)

    def headline(self) -> list[list[str]]:
        """The table that a run ends with, header first."""
        accuracy, f1 = self.final("accuracy"), self.final("macro_f1").mean(axis=1)
        floors = pd.Series(self.floors)[accuracy.columns]

        def cells(row: "pd.Series[float]") -> list[str]:
            return [f"{value:.3f}" for value in (*row, row.mean())]

        return [
            ["method", *accuracy.columns, "mean", "macro F1"],
            *([name, *cells(accuracy.loc[name]), f"{f1[name]:.3f}"] for name in accuracy.index),
            ["question only", *cells(floors), ""],
        ]
