"""What `dvc repro` would do in a project."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import Task, read_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.estimating import Item, Planner
from logitbank.pipeline.scoring.publishing import adopt_features, adopt_store
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.project import Project
from logitbank.stages.continual.runs import StepRuns
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.tuned import validation_rows

Run = tuple[str, int]


def plan_project(project: Project, planner: Planner) -> Iterator[Item]:
    bank, answers = planner.bank, Counter[str]()
    settled = {(method.name, seed) for method, seed in project.runs}
    for step in project.steps:
        if step.frozen:
            answers += step.prepared.answer_counts()
            continue
        task = read_task(step.task_folder, bank)
        answers.update(task.answers())
        teachers = list(_teachers(step, task, sorted(answers), planner))
        yield from teachers
        settled &= set() if any(item.to_do for item in teachers) else _finished(step, task, planner)
        to_train = len(project.runs) - len(settled)
        rows = to_train * step.train_settings.epochs * len(task.split("train"))
        seconds = None if to_train else 0.0
        if to_train and planner.trial:
            sizes = project.params.features.grid**2, step.train_settings.batch_size
            side_by_side = min(to_train, project.params.compute.workers)
            seconds = rows * _seconds_a_row(project.params.student, *sizes) / side_by_side
        yield Item(f"train-student-{step.number}", "students", len(settled), to_train, seconds)


def _teachers(step: Step, task: Task, answers: list[str], planner: Planner) -> Iterator[Item]:
    """What came by `dvc pull` is taken into the bank first, as the stages would."""
    project, bank = step.project, planner.bank
    if project.params.features.encoder != IMPORTED:
        for split in step.splits:
            file = step.features(split)
            adopt_features(file, bank, step.origin_of_output(file.parent, split))
        yield planner.features(f"cache-features-{step.number}", project.encoder(bank), task.rows)
    if step.number > 1 and project.uses_vlm and not step.has_imported_teacher:
        adopt_store(step.vlm_store, bank, step.origin_of_output(step.vlm_store.parent, "train"))
        teacher, spellings = step.teacher(bank), project.params.teacher.spellings
        rows = [*task.split("train"), *validation_rows(teacher.adapter, step, task.rows)]
        labels = list(dict.fromkeys(spellings.get(answer, answer) for answer in answers))
        yield planner.scores(f"cache-llm-{step.number}", teacher, rows, labels)


def _finished(step: Step, task: Task, planner: Planner) -> set[Run]:
    """The runs that work/ shows to be done. Any other may still turn out to be in the bank."""
    project, bank, done = step.project, planner.bank, set[Run]()
    with suppress(LogitbankError):
        if _said(step.rows("train")) != _said(task.split("train")):
            return done
        if project.params.features.encoder != IMPORTED and Features(
            step.features("train")
        ).fingerprint != digest(project.encoder(bank).recipe):
            return done
        step_runs = StepRuns(step)
        for method, seed in project.runs:
            with suppress(LogitbankError):
                live = method.uses_vlm and step.number > 1 and not step.has_imported_teacher
                if live and Store(step.vlm_store).fingerprint != digest(step.teacher(bank).recipe):
                    continue
                if step_runs.run(method, seed).key == Checkpoint(step.model(method.name, seed)).run:
                    done.add((method.name, seed))
    return done


def _said(rows: list[Row]) -> list[tuple[str, str]]:
    return sorted((row.key, row.answer) for row in rows)


@cache
def _seconds_a_row(settings: StudentSettings, patches: int, batch_size: int) -> float:
    """Of plain training, on made-up features. A method with rows of its own takes longer."""
    import torch

    from logitbank.pipeline.runtime.device import seconds
    from logitbank.pipeline.runtime.onednn import use_onednn
    from logitbank.pipeline.students.loading import new_student
    from logitbank.pipeline.training.trainer import repeatable

    use_onednn(student := new_student(settings, (patches, 512), ["yes", "no"]))
    optimiser = torch.optim.Adam(student.parameters(), fused=True)
    features = torch.randn(batch_size, patches, 512, device=student.head.weight.device)

    def step() -> None:
        loss = student(features, batch_size * ["What is the state of the grasper?"]).mean()
        loss.backward()
        optimiser.step()

    with repeatable():
        return sorted(seconds(step) for _ in range(5))[2] / batch_size
