"""What is recorded after each epoch: each term of the loss, and the validation accuracy."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from logitbank.pipeline.data.scores import scores_on
from logitbank.pipeline.runtime.device import seed_for
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.training.method import Method

TERM, BEST, BEST_STATE, ACCURACY = "term.", "best.", "best-state.", "accuracy"


class Curves:
    def __init__(self, method: Method, student: Student) -> None:
        self._method, self._run, self._student = method, method.dataset.run, student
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
            self._keep(BEST, self._student.state_dict())
            # Its `finish` may make the answers from its state, as from a running mean of weights.
            if not self._method.answers_plainly():
                self._keep(BEST_STATE, self._method.state)

    def finish(self) -> dict[str, Any]:
        """Give the student the weights of the epoch that is kept. Returns what there is to say."""
        rows, about = len(self._run.rows), dict[str, Any]()
        about["terms"] = {name: (sums / rows).tolist() for name, sums in self._named(TERM).items()}
        if ACCURACY in self.state:
            about["validation"] = self.state[ACCURACY].tolist()
        if best := self._named(BEST):
            self._student.load_state_dict(best)
            self._method.state.update(self._named(BEST_STATE))
            about["kept_epoch"] = self._best_epoch() + 1
        return about

    def _keep(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.state |= {prefix + name: values.detach().clone() for name, values in tensors.items()}

    def _named(self, prefix: str) -> dict[str, Tensor]:
        names = sorted(name for name in self.state if name.startswith(prefix))
        return {name.removeprefix(prefix): self.state[name] for name in names}

    def _best_epoch(self) -> int:
        """Of equals, the latest."""
        accuracies = self.state[ACCURACY].nan_to_num(-1).tolist()
        return max(range(len(accuracies)), key=lambda epoch: (accuracies[epoch], epoch))

    def _accuracy(self) -> float:
        """The mean over the tasks. It draws no random number, so training goes on as without it."""
        student, run = self._student, self._run
        modes = {module: module.training for module in student.modules()}
        with torch.random.fork_rng(devices=[]):
            seed_for(run.seed, run.step, "finish")
            scores = self._method.validation_scores(student.eval())
        for module, mode in modes.items():
            module.training = mode
        return fmean(
            scores_on(task.rows, [student.answers[n] for n in values.argmax(1)])["accuracy"]
            for task, values in zip(run.validation, scores, strict=True)
        )
