"""An epoch with cached teachers, against one with none and one with live teachers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import LABELS, Features, write_features
from logitbank.cache.keys import digest
from logitbank.cache.selection import LooseCells
from logitbank.cache.values import inverse
from logitbank.pipeline.bench.models import loaded_instructblip
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.kernels import use_onednn
from logitbank.pipeline.settings import DistillSettings, StudentSettings, TrainSettings
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.factory import logits_of, new_student
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.teachers.trie_scorers import InstructBlipScorer
from logitbank.pipeline.training.adam import Adam
from logitbank.pipeline.training.dataset import Batch, StepDataset
from logitbank.pipeline.training.loop import train_step
from logitbank.pipeline.training.losses import distillation_loss
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.run import Run
from logitbank.pipeline.training.targets import Targets
from logitbank.pipeline.training.trainer import optimiser_for, repeatable

SHAPE, ALPHA, WEIGHT = (25, 512), 0.8, 0.05


class Live(Method):
    """Equation 2 with every teacher run on every batch, the VLM by our own fast scorer."""

    past: Sequence[Student]
    vlm: Teacher

    def loss(self, student: Student, batch: Batch) -> Tensor:
        rows = [self.dataset.rows[n] for n in batch.positions.tolist()]
        with torch.no_grad():
            taught = [teacher(batch.patches, batch.questions) for teacher in self.past]
        taught.append(self.dataset.tensor(inverse(self.vlm.score(rows, student.answers))))
        logits, settings = student(batch.patches, batch.questions), self.dataset.run.distill
        terms = (distillation_loss(logits[:, : t.shape[1]], t, settings).mean() for t in taught)
        return ALPHA * cross_entropy(logits, batch.labels) + WEIGHT * sum(terms)


def epochs(work: Workload) -> Iterator[Figure]:
    frames = 4 if work.size == "tiny" else 250
    rows, answers = work.rows(frames, 4), list(dict.fromkeys(["no", *work.answers]))
    plain = _plain_run(work, rows)
    features = Features(plain.features[0])
    new = partial(new_student, plain.student, SHAPE)
    past = [new(answers[: 1 + n * len(answers) // 4]).eval() for n in (1, 2, 3)]

    def taught(rows: Sequence[Row], vlm: Targets) -> Run:
        targets = [*(Targets(s.answers, logits_of(s, rows, features)) for s in past), vlm]
        teachers = [(np.full(len(rows), WEIGHT, np.float32), target) for target in targets]
        return replace(plain, rows=rows, alpha=ALPHA, teachers=teachers)

    # The values of cached scores do not change their cost.
    cached = taught(rows, Targets(answers, np.ones((len(rows), len(answers)), np.float32)))
    with repeatable():
        runs = [_epoch(run, new(answers)) for run in (plain, cached)]
        alone, with_teachers = (times[1:] for times in interleaved(1 + 3 * work.rounds, *runs))
    title = "An epoch with 3 past students and the VLM, against an `ft` epoch"
    note = f"{median(with_teachers):.3g} s against {median(alone):.3g}, for {len(rows):,} rows"
    yield Figure(title, ratios(with_teachers, alone), "×", note)

    # One batch, as shuffling draws it: each row from another frame.
    few, known = rows[::4][: plain.training.batch_size], answers[:22]
    vlm = InstructBlipScorer(loaded_instructblip(work.size, work.offline))
    past = [new(known[:count]).eval() for count in (8, 12, 18)]
    cached, student = taught(few, Targets(known, inverse(vlm.score(few, known)))), new(known)
    live = Live(StepDataset(replace(plain, rows=few), student), {})
    live.past, live.vlm = past, vlm
    banked = Method(StepDataset(cached, student), {})
    batch = live.dataset.batch(torch.arange(len(few)))
    losses = [method.loss(student.eval(), batch).item() for method in (live, banked)]
    if not abs(losses[0] - losses[1]) <= 1e-3:
        raise LogitbankError(f"Live and cached teachers give the losses {losses}.")
    optimiser = optimiser_for(student, TrainSettings())
    slow, quick = interleaved(
        work.rounds, *(partial(one_epoch, student, m, optimiser) for m in (live, banked))
    )
    note = f"{median(slow):.3g} s a batch against {median(quick):.3g}; the same loss"
    title = f"Cached teachers against live ones, with InstructBLIP ({work.size}) and 22 answers"
    yield Figure(title, ratios(slow, quick), "×", note)


def _plain_run(work: Workload, rows: Sequence[Row]) -> Run:
    keys, file = list(dict.fromkeys(row.image_key for row in rows)), work.folder / "features.h5"
    patches = np.random.default_rng(0).standard_normal((len(keys), 1, *SHAPE), np.float32)
    cells = LooseCells(keys, LABELS, patches.__getitem__)
    write_features(file, cells, {"kind": "random"}, digest("random"))
    return Run(
        method=Method,
        options=Method.Options(),
        seed=0,
        step=4,
        rows=rows,
        features=[file],
        encoder=Features(file).description,
        student=StudentSettings(kind="light"),
        training=TrainSettings(rate=1e-3, epochs=10, curves=False),
        distill=DistillSettings(),
    )


def one_epoch(student: Student, method: Method, optimiser: Adam) -> None:
    for batch in method.dataset.shuffled():
        train_step(optimiser, [method.loss(student, batch)])


def _epoch(run: Run, student: Student) -> "partial[None]":
    use_onednn(student)
    optimiser = optimiser_for(student, TrainSettings())
    return partial(one_epoch, student.train(), Method(StepDataset(run, student), {}), optimiser)
