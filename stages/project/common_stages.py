"""The stages that every project begins and ends with."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.data.check import Findings
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.teacher_choice import peft_base
from logitbank.stages.project.dvc_yaml import require_current_graph, users_outputs_in_git
from logitbank.stages.project.git import write_ignore_file
from logitbank.stages.project.hard_links import require_no_links
from logitbank.stages.project.layout import DEMO, INPUTS, RESULTS
from logitbank.stages.project.pins import pin
from logitbank.stages.project.project import Project
from logitbank.stages.project.stage import IN_GIT, PERSIST, BankingStage, Stage

if TYPE_CHECKING:
    from logitbank.pipeline.report.report import Report

WARNINGS_SHOWN = 5
FIGURES = ("accuracy", "calibration", "epochs", "final", "weights")
# What a report writes into each of its folders. Whatever else is put there stays out of Git.
REPORT_FOLDERS = {
    "tables": [f"*.{suffix}" for suffix in ("csv", "md", "tex")],
    "figures": [f"{name}.{suffix}" for name in FIGURES for suffix in ("pdf", "svg")],
}
log = logging.getLogger(__name__)


class DrawDemo(Stage):
    command = "draw-demo"

    def outs(self) -> list[Path]:
        return [DEMO]

    def run(self) -> None:
        from logitbank.pipeline.data.demo import draw_demo

        draw_demo(DEMO)


@dataclass
class ProjectStage(Stage):
    """A stage that a project has once."""

    project: Project[Any]

    @classmethod
    def of(cls, project: Project[Any]) -> Self:
        return next(stage for stage in project.stages if isinstance(stage, cls))


class Survey(ProjectStage):
    """Checks the inputs, and writes the digests that the other stages depend on.

    DVC trusts a file's size and date, so it watches these digests and not the files themselves.
    """

    command, always_runs = "survey", True
    marks: ClassVar[Mapping[str, bool]] = IN_GIT | PERSIST

    @abstractmethod
    def hub_models(self) -> Iterable[str | None]:
        """The names in params.yaml of the models that a run would load."""

    @abstractmethod
    def findings(self) -> list[Findings]:
        """What `check` says of each task. It uses no bank."""

    @abstractmethod
    def require_sound_tasks(self) -> None: ...

    def require_runnable(self) -> None:
        """Refuse what is wrong with the project itself, before any task or model is read."""

    def deps(self) -> list[Path]:
        return [DEMO] if self.project.params.demo else []

    def outs(self) -> list[Path]:
        return [INPUTS]

    def pin_models(self) -> None:
        locate, bank = self.project.locate, self.project.bank
        for name in dict.fromkeys(filter(None, self.hub_models())):
            pin(locate(name), bank)
            # One that cannot be found is refused by the stage that needs it, after the tasks.
            with suppress(LogitbankError):
                if base := peft_base(locate(name), bank):
                    pin(locate(base), bank)

    def run(self) -> None:
        keep_data_out_of_git(self.project)
        self.require_runnable()
        require_current_graph(self.project)
        require_no_links()
        self.pin_models()
        self.require_sound_tasks()
        live = [stage for stage in self.project.stages if not stage.frozen]
        stamps = {path: inputs for stage in live for path, inputs in stage.stamps().items()}
        for path, inputs in stamps.items():
            write_json(path, {"fingerprint": digest(inputs)})


class Reporting(ProjectStage):
    command = "report"
    files: ClassVar[Sequence[str]]  # that its report has, beside the page, tables and metrics
    # The files that quote rows. DVC's cache keeps them, so they follow the experiment too.
    private: ClassVar[Sequence[str]] = ("predictions.csv",)
    written_by_commands: ClassVar[Sequence[Path]] = ()  # other results, which no stage writes

    @abstractmethod
    def report(self) -> "Report": ...

    @abstractmethod
    def show(self) -> None:
        """Print the main results."""

    def outs(self) -> list[Path]:
        return [RESULTS / name for name in (*self.files, "report.html", "tables")]

    def metrics(self) -> list[Path]:
        return [RESULTS / "metrics.json"]

    def marks_of(self, out: Path) -> Mapping[str, bool]:
        return {} if out.name in self.private else IN_GIT

    def in_git(self) -> Iterator[str]:
        """Patterns for the results that Git takes."""
        for out in (*self.outs(), *self.metrics(), *self.written_by_commands):
            if out.name not in self.private:
                inside = REPORT_FOLDERS.get(out.name, [""])
                yield from ((out / pattern).as_posix() for pattern in inside)

    def require_one_experiment(self) -> None:
        """Refuse if any file in results/ is from another experiment than the present one."""
        from logitbank.stages.project.dvc import altered_outputs

        if altered := altered_outputs(self.name):
            raise LogitbankError(
                f"{altered[0]} is not the one that this experiment wrote. Run `dvc repro`."
            )

    def run(self) -> None:
        self.report().write(RESULTS)
        self.show()


def keep_data_out_of_git(project: Project[Any]) -> None:
    outputs = *Reporting.of(project).in_git(), *users_outputs_in_git(project.root)
    write_ignore_file(project.root, outputs)


def begin_outside_dvc(project: Project[Any]) -> Survey:
    """Check the project and pin its models, for a command that does stages' work without DVC."""
    if project.params.demo and not DEMO.exists():
        DrawDemo().run()
    survey = Survey.of(project)
    survey.require_runnable()
    survey.pin_models()
    return survey


def plan_project(project: Project[Any], probes: bool) -> Iterator[Estimate]:
    """What `dvc repro` would do. With `probes`, a little of it is done, and timed."""
    begin_outside_dvc(project)
    planner = Planner(project.bank, probes)
    for stage in project.stages:
        if isinstance(stage, BankingStage) and not stage.frozen:
            yield from stage.plan(planner)


def warn(task: str, report: Findings) -> None:
    for problem in report.warnings[:WARNINGS_SHOWN]:
        log.warning("Warning: %s, %s", task, problem)
    if (more := len(report.warnings) - WARNINGS_SHOWN) > 0:
        log.warning("Warning: %s has %d more, which `logitbank check --all` lists", task, more)
    for overlap in report.overlap:
        log.warning("Warning: in %s, %s. The results will say so", task, overlap)
    if "test" not in report.splits:
        log.warning("Warning: %s has no test rows, so the results will leave it out", task)
