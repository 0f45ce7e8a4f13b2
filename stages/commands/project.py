"""The commands that start, change and compare projects."""

import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import LogitbankError
from logitbank.stages import options

if TYPE_CHECKING:
    from logitbank.pipeline.report.report import Report
    from logitbank.stages.continual.project import ContinualProject


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the project.")],
    task: Annotated[
        list[Path] | None, Option(help="A task's folder; repeat it, in order. With none: the demo.")
    ] = None,
    teacher: Annotated[
        list[str] | None,
        Option(
            help="A hub name, folder or file; repeat it. With an lvlm preset, the VLM to tune.",
            show_default="heads fitted on DINOv2-small",
        ),
    ] = None,
    method: Annotated[list[str] | None, Option(help="A method to run; repeat it.")] = None,
    seed: Annotated[list[int] | None, Option(help="A seed to run; repeat it.")] = None,
    preset: Annotated[
        str | None,
        Option(
            help="accurate: tunes the encoder's last blocks, for more accuracy and time. "
            "transfer: a student taught on unlabelled frames, and its controls. "
            "paper: LMT++ as published. paper-small: its comparison on a laptop. "
            "lvlm: tune and ground a VLM. lvlm-paper: at full size."
        ),
    ] = None,
    settings: options.SettingList = None,
) -> None:
    """Write a project that `dvc repro` runs."""
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.runtime.device import device_name
    from logitbank.stages.continual import scaffold as continual
    from logitbank.stages.lvlm import scaffold as lvlm
    from logitbank.stages.project.params import assigned
    from logitbank.stages.project.scaffold import LVLM_PRESETS, require_room, write_project

    require_room(folder, demo=not task)
    changes = dict(map(assigned, settings or []))
    device = device_name()
    if preset and preset in LVLM_PRESETS:
        if teacher and len(teacher) > 1:
            raise BadParameter(f"--preset {preset} tunes one model. List others as its `rivals`.")
        if method:
            raise BadParameter(f"--method is for continual learning, not for --preset {preset}.")
        tuning = lvlm.new_project(
            folder, task or [], teacher[0] if teacher else None, seed or [], preset, changes
        )
        write_project(tuning)
        model, name = tuning.params.vlm.model, tuning.params.tasks[0].name
        print(f"Wrote a project that tunes {model} on {name}.")
    else:
        project = continual.new_project(
            folder, task or [], teacher or [], method or [], seed or [], preset, changes
        )
        write_project(project)
        params, models = project.params, []
        if project.uses_vlm:
            models.append(params.teacher.model)
        if "teachers" in project.transfer_sources:
            models += [choice.model for choice in params.transfer_settings.teachers]
        taught = f", taught by {' and '.join(dict.fromkeys(models))}" if models else ""
        print(f"Wrote a project with {counted(len(params.tasks), 'task')}{taught}.")
    print(f"It will run on {device}. Next:")
    if not (shutil.which("logitbank") and shutil.which("dvc")):
        print(f'  export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"')
    print(f"  cd {shlex.quote(str(folder))}\n  dvc repro")


def results() -> None:
    """Print the results table of a project that has run."""
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.common_stages import Reporting
    from logitbank.stages.project.dvc import unfinished_stages

    project = open_project()
    if behind := unfinished_stages():
        raise LogitbankError(
            f"The stage {behind[0]} is not up to date, so the table could mix old and new results. "
            "Run `dvc repro`. The last finished run's tables are in results/."
        )
    reporting = Reporting.of(project)
    reporting.require_one_experiment()
    reporting.show()


def search(
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="NAME=A,B...", help="Such as train.epochs=12,24. Each combination is tried."
        ),
    ] = None,
    file: Annotated[
        Path | None, Option(help="Candidates, one a line: a method, then NAME=VALUE.", exists=True)
    ] = None,
    method: Annotated[
        list[str] | None, Option(help="Choose by this method; repeat it.", show_default="all")
    ] = None,
    seed: Annotated[
        list[int] | None, Option(help="Repeat it.", show_default="the project's")
    ] = None,
    write: Annotated[bool, Option(help="Write the choice into params.yaml.")] = True,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Choose each method's settings on validation rows, and write them into params.yaml.

    With no settings and no --file, it tries the candidates that each method comes with.
    """
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual import search
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc
    from logitbank.stages.project.layout import PARAMS, SEARCH_LOG
    from logitbank.stages.project.params import changed, load_yaml, save_yaml

    if settings and file:
        raise BadParameter("Give either settings, such as train.epochs=12,24, or --file.")
    project = open_continual(bank, given_workers(workers, scheduler))
    if file:
        listed = search.listed_in(file)
        candidates = [entry for entry in listed if not method or entry.methods[0] in method]
    elif settings:
        candidates = search.grid(project, settings, method or [])
    else:
        candidates = search.usual_candidates(project, method or [])
    if not candidates:
        raise BadParameter("There is no candidate to try.")
    begin_outside_dvc(project).require_sound_tasks()
    seeds, outcomes = seed or project.params.seeds, []
    for outcome in search.tried(project, candidates, seeds):
        outcomes.append(outcome)
        print(outcome, flush=True)
    chosen = search.winners(candidates, outcomes)
    for best in chosen:
        print(f"The best for {best.candidate.contest} is {best.settings}.")
    if not write:
        return
    search.record(candidates, outcomes, seeds)
    changes = search.changes_of([best.candidate for best in chosen])
    save_yaml(PARAMS, changed(load_yaml(PARAMS), changes))
    for control, taught in open_continual(bank).unmatched_controls.items():
        print(f"{control} has other settings than {taught}, so the report will call it no control.")
    print(f"Wrote that into {PARAMS}, and the trials into {SEARCH_LOG}. Next: dvc repro")


def average_orders(
    orders: Annotated[
        int | None, Option(min=2, help="How many.", show_default="as many as there are tasks")
    ] = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Run the study in several orders of its tasks, and write their average into results/orders."""
    from logitbank.pipeline.report.orders import orders_report
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual.stages.report import ORDERS
    from logitbank.stages.continual.trials import results_in_orders
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc

    project = open_continual(bank, given_workers(workers, scheduler))
    survey = begin_outside_dvc(project)
    survey.require_sound_tasks()
    if not any("test" in report.splits for report in survey.findings()):
        raise LogitbankError("No task has test rows, so there is nothing to average.")
    report = orders_report(results_in_orders(project, orders or max(2, len(project.params.tasks))))
    _publish(report, ORDERS, project)


def cross_validate(
    folds: Annotated[
        int | None,
        Option(min=2, help="How many.", show_default="5, or the fewest groups that a task has"),
    ] = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Run the study with each video or patient held out once, and write into results/folds."""
    from logitbank.pipeline.report.folds import folds_report
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual.trials import results_in_folds
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc
    from logitbank.stages.project.layout import FOLDS

    project = open_continual(bank, given_workers(workers, scheduler))
    begin_outside_dvc(project).require_sound_tasks()
    _publish(folds_report(results_in_folds(project, folds)), FOLDS, project)


def _publish(report: "Report", folder: Path, project: "ContinualProject") -> None:
    """Write a report that DVC does not watch, with a digest of its settings, and print it."""
    from logitbank.cache.files import publishing, write_json
    from logitbank.pipeline.report.terminal import print_table
    from logitbank.stages.continual.stages.report import STAMP, settings_stamp

    with publishing(folder) as draft:
        draft.mkdir()
        report.write(draft)
        write_json(draft / STAMP, settings_stamp(project))
    for name in ("final", "differences", "teacher-gain"):
        if name in report.tables:
            print_table(report.tables[name])
    print(f"Wrote {folder / 'report.html'}.")


def add_task(task: Annotated[Path, Argument(help="A folder with a qa.csv.")]) -> None:
    """Append a task to the project. `dvc repro` then trains the new step alone."""
    from logitbank.pipeline.data.task import read_task
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.layout import PARAMS
    from logitbank.stages.project.params import load_yaml, save_yaml
    from logitbank.stages.project.scaffold import task_entry

    project, document = open_continual(), load_yaml(PARAMS)
    for name, folder in project.task_folders().items():
        if folder == task.resolve():
            raise LogitbankError(f"{task} is the task {name} already.")
    entry = task_entry(
        project.root, read_task(task), [listed.name for listed in project.params.tasks]
    )
    document["tasks"].append(entry)
    save_yaml(PARAMS, document)
    write_dvc()
    print(f"{entry['name']} is step {len(document['tasks'])}. Next: dvc repro")


def write_dvc() -> None:
    """Bring dvc.yaml, .gitignore and an older params.yaml up to date."""
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.common_stages import keep_data_out_of_git
    from logitbank.stages.project.dvc_yaml import write_graph
    from logitbank.stages.project.hard_links import undo_links

    project = open_project()
    if kept := project.migrate():
        print(f"Wrote into params.yaml the values that it had left out: {', '.join(kept)}.")
    keep_data_out_of_git(project)
    write_graph(project)
    undo_links()
