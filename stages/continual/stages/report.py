"""The stage `report` of a continual-learning project."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json
from logitbank.cache.keys import digest, file_digest
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import steps_of
from logitbank.stages.project.common_stages import Reporting
from logitbank.stages.project.layout import FOLDS, RESULTS, SEARCH_LOG, STOPPED
from logitbank.stages.project.pins import pinned

if TYPE_CHECKING:
    from logitbank.pipeline.report.report import Report
    from logitbank.pipeline.report.results import Results

ORDERS = RESULTS / "orders"
# The reports that DVC does not watch, each with the command that writes it and a stamp.
REPEATED_STUDIES, STAMP = {ORDERS: "average-orders", FOLDS: "cross-validate"}, "settings.json"
# The settings that name a model, which is shown with its commit or without its path.
MODEL_SETTINGS = {"model", "encoder", "text_encoder", "teacher"}


def settings_stamp(project: ContinualProject) -> dict[str, str]:
    """A digest of the settings behind a report that DVC does not watch."""
    settings = project.params.model_dump(mode="json", exclude={"compute", "display_names"})
    for task in settings["tasks"]:
        del task["path"], task["retired"]
    return {"fingerprint": digest(settings)}


class ContinualReporting(Reporting):
    project: ContinualProject
    computes = ("report",)
    files = (
        "summary.csv",
        "validation.csv",
        "weights.csv",
        "predictions.csv",
        "accuracy.csv",
        "accuracy.vega.json",
        "measures.csv",
        "recall.csv",
        "confusion.csv",
        "epochs.csv",
        "epochs.vega.json",
        "figures",
    )
    params = ("tasks", "methods", "seeds", "train")
    written_by_commands = (
        *(
            folder / name
            for folder in REPEATED_STUDIES
            for name in ("summary.csv", "metrics.json", "report.html", "tables", STAMP)
        ),
        SEARCH_LOG,
    )

    def deps(self) -> list[Path]:
        deps = []
        for step in steps_of(self.project):
            deps += [step.prepared.totals_file, step.prepared.floors_file]
            deps += [step.weights_file, step.evaluation_file]
            if step.number > 1:
                deps.append(step.teacher_file)
            if step.has_transfer:
                deps.append(step.transfer_file)
            if "test" in step.splits:
                deps.append(step.rows_folder("test"))
        return deps

    def stamped(self) -> object:
        """What the report states beyond its dependencies, such as the overlap between tasks."""
        tasks = [step.read_task() for step in steps_of(self.project) if not step.frozen]
        rows = [
            [(row.image_key, row.split, row.group) for row in task.with_unlabelled]
            for task in tasks
        ]
        params = self.project.params
        stopped = self.project.root / STOPPED
        kept = file_digest(stopped) if stopped.exists() and params.frozen_steps else None
        log = self.project.root / SEARCH_LOG
        searched = [file_digest(log)] if log.exists() else []
        return [self.project.code_of_methods, rows, set_up(self.project), kept, *searched]

    def report(self) -> "Report":
        from logitbank.pipeline.report.continual import continual_report
        from logitbank.pipeline.report.search_log import read_trials, trials_table
        from logitbank.pipeline.report.table import with_notices
        from logitbank.stages.continual.results import student_costs

        results = self._results
        # A student is timed only to be set beside a teacher.
        costs = student_costs(self.project, results.compared if len(results.teacher_tests) else [])
        report = continual_report(replace(results, costs=costs, set_up=set_up(self.project)))
        trials = trials_table(read_trials(self.project.root / SEARCH_LOG), results.display_name)
        return replace(report, tables={**report.tables, **with_notices([trials], report.notices)})

    def require_one_experiment(self) -> None:
        super().require_one_experiment()
        for folder, command in REPEATED_STUDIES.items():
            stamp = folder / STAMP
            if stamp.exists() and read_json(stamp) != settings_stamp(self.project):
                raise LogitbankError(
                    f"{folder} was made with other settings than params.yaml has now. Run "
                    f"`logitbank {command}` again, or move that folder."
                )

    def show(self) -> None:
        from logitbank.pipeline.report.terminal import print_findings, print_headline

        print_headline(self._results)
        print_findings(self._results)
        models = steps_of(self.project)[-1].models.relative_to(self.project.root)
        print(f"The report is {RESULTS / 'report.html'}, and the final students are in {models}.")

    @cached_property
    def _results(self) -> "Results":
        from logitbank.stages.continual.results import gather_results

        return gather_results(self.project)


def set_up(project: ContinualProject) -> dict[str, str]:
    """Each section of params.yaml in words. A teacher that no method uses is left out."""
    params = project.params
    unused = {"teacher": not project.uses_vlm, "transfer": not project.transfer_sources}
    unused["display_names"] = not params.display_names
    left_out = {"compute", "options", "tasks", *(name for name, skip in unused.items() if skip)}
    sections = params.model_dump(exclude=left_out)
    if project.transfer_sources:
        sections["transfer"] = params.transfer_settings.model_dump()
    for step, task in enumerate(params.tasks, 1):
        sections[f"task {step}"] = task.model_dump(exclude={"path"}, exclude_none=True)
    sections |= {f"options.{name}": project.options[name].model_dump() for name in params.methods}
    return {name: _in_words(project, name, value) for name, value in sections.items()}


def _in_words(project: ContinualProject, name: str, value: Any) -> str:
    def nested(name: str, value: Any) -> str:
        text = _in_words(project, name, value)
        return f"({text})" if isinstance(value, dict) else text

    if isinstance(value, dict):
        return "; ".join(
            f"{key}: {nested(key, v)}" for key, v in value.items() if v not in ([], {})
        )
    if isinstance(value, list | tuple):
        return ", ".join(nested(name, item) for item in value)
    if isinstance(value, str) and name in MODEL_SETTINGS:
        is_local = PurePath(value).is_absolute() or value.startswith(("..", "~"))
        return PurePath(value).name if is_local else pinned(value, project.root)
    return value if isinstance(value, str) else json.dumps(value)
