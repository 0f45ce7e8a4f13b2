"""From the choice of a frozen teacher to its stores.

The teacher is found, checked for leaks and given the step's training rows. It then has a pass for
each store, which `cache_pass` scores.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.data.candidates import Candidates
from logitbank.pipeline.data.rows import Row, answer_name, answers_named, as_stored, in_split
from logitbank.pipeline.data.task import require_images, scan_task
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass
from logitbank.pipeline.scoring.publish import adopt_rows, cache_scores
from logitbank.pipeline.scoring.teacher_choice import find_teacher, spelled_for
from logitbank.pipeline.settings import DistillSettings, ShortlistSettings, TeacherChoice
from logitbank.pipeline.step.fitted_heads import fitting_estimates, ready, state_passes
from logitbank.pipeline.step.teacher_trial import Announcer, TeacherTrial
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.training.transfer import transfer_readings
from logitbank.pipeline.vlm.adapters.adapter import Adapter


class DirectChoice(TeacherChoice):
    """A choice that is made in a call, where the model may also be a store or a Python object."""

    model: Any
    prompt: str | None = None  # the teacher checks it, and says what it needs


@dataclass(frozen=True)
class TaskRows:
    """A task's rows, as the leak check needs them."""

    name: str
    rows: Sequence[Row]
    is_later: bool = False  # than the step
    # Stand-ins for training rows that `rows` lacks, with which its test rows may share images.
    shared: Sequence[Row] = ()


@dataclass(frozen=True)
class StepRows:
    """The rows of the task that a teacher is to teach, and of the tasks that it may not leak."""

    train: Sequence[Row]
    val: Sequence[Row]
    # In order. It reads every task, so it is called only for a tuned teacher.
    tasks: Callable[[], Sequence[TaskRows]]

    @classmethod
    def outside_project(cls, rows: Sequence[Row], bank: Bank, earlier: Sequence[Row] = ()) -> Self:
        """From some or all rows of the task, and those of any earlier tasks."""
        train = [row for row in in_split(rows, "train") if row.answer]
        return cls(train, in_split(rows, "val"), partial(_tasks_of, [*earlier, *rows], bank))


@dataclass(frozen=True)
class StorePaths:
    """Where one teacher's stores go."""

    train: Path
    validation: Path  # only for a teacher that was tuned on the step's training rows
    transfer: Path

    @classmethod
    def numbered(cls, folder: Path, number: int) -> Self:
        """Of one of the teachers that share a folder. They count from 1."""
        ending = ".zarr" if number == 1 else f"-{number}.zarr"
        return cls(*(folder / f"{name}{ending}" for name in ("scores", "validation", "transfer")))


@dataclass(frozen=True)
class TeacherStores:
    """All that training needs of a frozen teacher."""

    train: Store
    spelled: Mapping[str, str]  # each answer, and the text that a VLM scored for it
    validation: tuple[Store, Sequence[Row]] | None = None
    transfer: Store | None = None


@dataclass(frozen=True)
class StepTeacher:
    """A frozen teacher that is ready to teach one step."""

    choice: TeacherChoice
    spec: TeacherSpec  # as `for_step` returns it
    rows: StepRows
    spelled: Mapping[str, str]  # each answer, and the text that a VLM scores for it
    transfer_rows: Sequence[Row] = ()
    readings: Sequence[DistillSettings] = (DistillSettings(),)  # of the methods that it teaches

    @cached_property
    def training_pass(self) -> TeacherPass:
        texts = self.spelled.values() if self.spec.answers is None else self.spelled.keys()
        answers = list(dict.fromkeys(texts))
        return _training_pass(self.spec, self.choice, self.rows.train, answers, self.spelled)

    def passes(self, paths: StorePaths) -> dict[Path, TeacherPass]:
        """What each of its stores is to hold."""
        passes, adapter = {paths.train: self.training_pass}, self.spec.tuned_adapter
        if adapter and adapter.tuned_on(self.rows.train):
            if not self.rows.val:
                raise LogitbankError(
                    f"{adapter.folder} was tuned on {self.rows.train[0].folder.name}, so its "
                    "accuracy must be taken on validation rows, and that task has none. Mark some "
                    "as `val`, and tune it again."
                )
            passes[paths.validation] = self.training_pass.on(self.rows.val)
        if self.transfer_rows:
            passes[paths.transfer] = self.training_pass.on(self.transfer_rows)
        return passes

    def require_able(self, wanted: TeacherPass, bank: Bank) -> None:
        """Refuse a pass that the bank lacks and that the teacher could not score."""
        if wanted.banked(bank).misses():
            self.spec.check(wanted.rows, wanted.labels)

    def trial(self, wanted: TeacherPass) -> TeacherTrial:
        """Its trial on the pass's training rows, with its scores read as training reads them."""
        trial = TeacherTrial(wanted, spelled_for(self.spec.answers, self.spelled))
        if not self.transfer_rows:
            return replace(trial, readings=self.readings)
        readings = trial.readings if self.spec.fitting else transfer_readings(self.spec.quantity)
        return replace(trial, readings=readings, takes_best=True)

    def cache(
        self, wanted: TeacherPass, out: Path, bank: Bank, workers: Workers | None = None
    ) -> HitCounts:
        trial = self.trial(wanted)
        return cache_pass(wanted, out, bank, workers, trial.spellings, trial)

    def write_stores(self, paths: StorePaths, bank: Bank) -> TeacherStores:
        """Check and cache every pass, into a folder that has none of its stores yet."""
        stores = {}
        for out, wanted in self.passes(paths).items():
            self.require_able(wanted, bank)
            self.cache(wanted, out, bank)
            stores[out] = Store(out)
        measured = stores.get(paths.validation)
        validation = (measured, self.rows.val) if measured else None
        transfer = stores.get(paths.transfer)
        return TeacherStores(stores[paths.train], self.spelled, validation, transfer)


def find_chosen(
    choice: TeacherChoice, bank: Bank, find: Callable[..., TeacherSpec] = find_teacher
) -> TeacherSpec:
    """The teacher that a choice names. A project gives its `find`, which knows its pins."""
    given = choice.model, choice.prompt, choice.precision, bank
    return find(*given, fitted=choice.fitted, image_tokens=choice.image_tokens)


def for_step(spec: TeacherSpec, rows: StepRows) -> TeacherSpec:
    """The teacher as it is for these training rows, once it is known to leak nothing."""
    if adapter := spec.tuned_adapter:
        require_no_leak(adapter, rows)
    if rows.train and (spec.reads_images or spec.fitting):
        require_images(rows.train[0].folder, f"{spec.name} needs them.")
    return spec.fitted_on(rows.train)


def direct_pass(
    choice: TeacherChoice,
    scored: Sequence[Row],
    answers: Sequence[str],
    task_rows: Sequence[Row],
    bank: Bank,
) -> TeacherPass:
    """The pass over `scored` × `answers`, outside any step. It may be fitted on `task_rows`."""
    spec, rows = find_chosen(choice, bank), StepRows.outside_project(task_rows, bank)
    if spec.reads_images:
        require_images(scored[0].folder, "Its scores, if any, are in its teacher.zarr.")
    return _training_pass(for_step(spec, rows), choice, rows.train, answers).on(scored)


def cache_pass(
    wanted: TeacherPass,
    out: Path,
    bank: Bank,
    workers: Workers | None = None,
    spellings: Mapping[str, str] | None = None,
    trial: TeacherTrial | None = None,
) -> HitCounts:
    """Write the wanted cells to the store `out`. No head is fitted if the bank has them all.

    Early in a pass over training rows, it logs the teacher's `trial`, or one by the defaults.
    """
    spec, workers = wanted.spec, workers or Workers()
    announcer = Announcer(trial or TeacherTrial(wanted, spellings), bank)
    if spec.stored_at and Store(spec.stored_at).shortlist:
        # Its `score` could not say which answers were ruled out.
        adopt_rows(Store, spec.stored_at, wanted.rows, bank)
    if spec.fitting:
        Store.require_room(out)
        adopt_rows(Store, out, wanted.rows, bank)
    is_to_fit = spec.fitting and wanted.banked(bank).misses()
    with ready(spec, wanted.rows, bank, workers) if is_to_fit else nullcontext(spec) as able:
        hits = cache_scores(replace(wanted, spec=able), out, bank, workers, spellings, announcer)
    if hits.scored:
        announcer.finish()
    return hits


def estimates(planner: Planner, stage: str, trial: TeacherTrial) -> Iterator[Estimate]:
    """For `plan`: what `cache_pass` would have to do, and how good the teacher is."""
    if trial.wanted.spec.fitting:
        yield from fitting_estimates(planner, stage, trial)
    else:
        estimate = planner.teacher_pass(stage, trial.wanted, trial.sample)
        yield replace(estimate, trials=trial.results(planner.bank))


def seconds_spent(passes: Sequence[TeacherPass], bank: Bank) -> float | None:
    """What these cells cost to score, a fitted teacher's states included, if the bank knows."""
    if passes:
        rows = [row for wanted in passes for row in wanted.rows]
        passes = [*passes, *state_passes(passes[0].spec, rows)]
    banked = [wanted.banked(bank) for wanted in passes]
    times = [None if cells.misses() else cells.seconds() for cells in banked]
    return None if None in times else sum(filter(None, times))


def require_no_leak(adapter: Adapter, rows: StepRows) -> None:
    """Refuse a model that we tuned on test rows, on a later task, or on the rows that weigh it.

    Only such a model lists what it was tuned on, so no other teacher can be checked.
    """
    tasks = rows.tasks()
    so_far = [task for task in tasks if not task.is_later]
    trained = [row for task in so_far for row in in_split(task.rows, "train")]
    for task in tasks:
        tested = in_split(task.rows, "test")
        adapter.require_unseen(tested, [*trained, *task.shared], f"test rows of {task.name}")
        if task.is_later:
            adapter.require_unseen(task.rows, trained, f"rows of the later task {task.name}")
    if adapter.tuned_on(rows.train):
        adapter.require_unseen(rows.val, trained, f"validation rows of {so_far[-1].name}")


def _tasks_of(rows: Sequence[Row], bank: Bank) -> list[TaskRows]:
    """The tasks that these rows are from, with the test rows that the caller did not give."""
    tasks = []
    for folder in dict.fromkeys(row.folder for row in rows):
        given, whole = [row for row in rows if row.folder == folder], scan_task(folder, bank).rows
        known = list(dict.fromkeys([*given, *in_split(whole, "test")]))
        tasks.append(TaskRows(str(folder), known, shared=in_split(whole, "train")))
    return tasks


def _training_pass(
    spec: TeacherSpec,
    shortlist: ShortlistSettings,
    train: Sequence[Row],
    answers: Sequence[str],
    spelled: Mapping[str, str] | None = None,
) -> TeacherPass:
    """The pass over the training rows, from which any question's candidates are drawn too."""
    labels = _labels_for(spec, answers)
    # Logits come for all answers at once, so a shortlist would save nothing.
    if spec.quantity != "loss":
        return TeacherPass(spec, train, labels)
    if spec.stored_at and not shortlist.shortlist:
        shortlist = ShortlistSettings(**Store(spec.stored_at).shortlist)
    by_question = shortlist.candidates == "question"
    candidates = Candidates(train, answers_named(labels, spelled)) if by_question else None
    return TeacherPass(spec, train, labels, top=shortlist.top, candidates=candidates)


def _labels_for(spec: TeacherSpec, answers: Sequence[str]) -> list[str]:
    """The answers, or for a teacher that knows only some, its own spellings of those."""
    if spec.answers is None:
        stored = Store(spec.stored_at).labels if spec.stored_at else []
        return list(dict.fromkeys(as_stored(answers, stored)))
    wanted = set(map(answer_name, answers))
    labels = [label for label in spec.answers if answer_name(label) in wanted]
    if len(labels) < min(2, len(wanted)):
        raise LogitbankError(
            f"{spec.name} knows the answers {list(spec.answers)[:8]}, and the task has "
            f"{list(answers)[:8]}. It needs two of those to teach anything."
        )
    return labels
