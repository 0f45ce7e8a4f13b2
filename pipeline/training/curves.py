"""What is recorded after each epoch: each term of the loss, and the validation accuracy."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from logitbank.cache.features import Features
from logitbank.pipeline.data.marking import scores_on
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.loading import logits_of
from logitbank.pipeline.training.inputs import RunInputs

TERM, BEST, ACCURACY = "term.", "best.", "accuracy"


class Curves:
    def __init__(self, run: RunInputs, student: Student) -> None:
        self._run, self._student = run, student
        self._features = [Features(own.features) for own in run.validation]
        # All tensors, to be saved with a run's progress. A term's is the sum over an epoch's rows.
        self.state: dict[str, Tensor] = {}

    def add(self, epoch: int, rows: int, terms: dict[str, Tensor]) -> None:
        for name, value in terms.items():
            if TERM + name not in self.state:
                self.state[TERM + name] = value.new_zeros(self._run.training.epochs)
            self.state[TERM + name][epoch].add_(value, alpha=rows)

    def end_epoch(self, epoch: int) -> None:
        if not self._run.validation:
            return
        unknown = torch.full([self._run.training.epochs], math.nan, dtype=torch.float64)
        accuracies = self.state.setdefault(ACCURACY, unknown)
        accuracies[epoch] = self._accuracy()
        if self._run.training.keep == "best" and self._best_epoch() == epoch:
            weights = self._student.state_dict().items()
            self.state.update({BEST + name: values.clone() for name, values in weights})

    def finish(self) -> dict[str, Any]:
        """Give the student the weights of the epoch that is kept. Returns what there is to say."""
        rows, about = len(self._run.rows), dict[str, Any]()
        about["terms"] = {name: (sums / rows).tolist() for name, sums in self._named(TERM).items()}
        if ACCURACY in self.state:
            about["validation"] = self.state[ACCURACY].tolist()
        if best := self._named(BEST):
            self._student.load_state_dict(best)
            about["kept_epoch"] = self._best_epoch() + 1
        return about

    def _named(self, prefix: str) -> dict[str, Tensor]:
        names = sorted(name for name in self.state if name.startswith(prefix))
        return {name.removeprefix(prefix): self.state[name] for name in names}

    def _best_epoch(self) -> int:
        """Of equals, the latest."""
        accuracies = self.state[ACCURACY].nan_to_num(-1).tolist()
        return max(range(len(accuracies)), key=lambda epoch: (accuracies[epoch], epoch))

    def _accuracy(self) -> float:
        """The mean over the tasks. It draws no random number, so training goes on as without it."""
        student, accuracies = self._student, []
        modes = {module: module.training for module in student.modules()}
        with torch.random.fork_rng(devices=[]):
            for own, features in zip(self._run.validation, self._features, strict=True):
                best = logits_of(student.eval(), own.rows, features).argmax(1)
                accuracies.append(
                    scores_on(own.rows, [student.answers[n] for n in best])["accuracy"]
                )
        for module, mode in modes.items():
            module.training = mode
        return fmean(accuracies)
