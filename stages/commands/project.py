"""The commands that start, change and compare projects."""

import shlex
import shutil
import sysconfig
from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import LogitbankError
from logitbank.stages import options


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the project.")],
    task: Annotated[
        list[Path] | None, Option(help="A task's folder; repeat it, in order. With none: the demo.")
    ] = None,
    teacher: Annotated[
        list[str] | None,
        Option(
            help="A hub name, folder or file; repeat it. With an lvlm preset, the VLM to tune.",
            show_default="InstructBLIP if a GPU can hold it, else SmolVLM",
        ),
    ] = None,
    method: Annotated[list[str] | None, Option(help="A method to run; repeat it.")] = None,
    seed: Annotated[list[int] | None, Option(help="A seed to run; repeat it.")] = None,
    preset: Annotated[
        str | None,
        Option(
            help="transfer: a student taught on unlabelled frames, and its controls. "
            "paper: LMT++ as published. lvlm: tune and ground a VLM. lvlm-paper: at full size."
        ),
    ] = None,
    settings: options.SettingList = None,
) -> None:
    """Write a project that `dvc repro` runs."""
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
        print(f"Wrote a project with {len(params.tasks)} tasks{taught}.")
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
    """Choose settings on validation rows, and write them into params.yaml. No test row is used."""
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual import trials
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc
    from logitbank.stages.project.layout import PARAMS
    from logitbank.stages.project.params import changed, load_yaml, save_yaml

    if bool(settings) == bool(file):
        raise BadParameter("Give either settings, such as train.epochs=12,24, or --file.")
    project = open_continual(bank, given_workers(workers, scheduler))
    candidates = trials.grid(settings or [], method or [], project.params.methods)
    if file:
        listed = trials.listed_in(file)
        candidates = [entry for entry in listed if not method or entry.methods[0] in method]
    if not candidates:
        raise BadParameter("There is no candidate to try.")
    begin_outside_dvc(project).require_sound_tasks()
    scores = {}
    for candidate, accuracies in trials.tried(project, candidates, seed or []):
        scores[candidate] = mean = fmean(accuracies)
        by_task = " ".join(f"{accuracy:.3f}" for accuracy in accuracies)
        print(f"{mean:.3f} ({by_task}) {', '.join(candidate.methods)}: {candidate}", flush=True)
    chosen = trials.winners([(candidate, scores[candidate]) for candidate in candidates])
    for best in chosen:
        print(f"The best for {', '.join(best.methods)} is {best}.")
    if write:
        save_yaml(PARAMS, changed(load_yaml(PARAMS), trials.changes_of(chosen)))
        print(f"Wrote that into {PARAMS}. Next: dvc repro")


def average_orders(
    orders: Annotated[
        int | None, Option(min=2, help="How many.", show_default="as many as there are tasks")
    ] = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Run the study in several orders of its tasks, and write their average into results/orders."""
    from logitbank.cache.files import publishing, write_json
    from logitbank.pipeline.report.orders import orders_report
    from logitbank.pipeline.report.terminal import print_table
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual.stages.report import ORDERS, ORDERS_STAMP, orders_stamp
    from logitbank.stages.continual.trials import results_in_orders
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc

    project = open_continual(bank, given_workers(workers, scheduler))
    survey = begin_outside_dvc(project)
    survey.require_sound_tasks()
    if not any("test" in report.splits for report in survey.findings()):
        raise LogitbankError("No task has test rows, so there is nothing to average.")
    report = orders_report(results_in_orders(project, orders or max(2, len(project.params.tasks))))
    with publishing(ORDERS) as draft:
        draft.mkdir()
        report.write(draft)
        write_json(draft / ORDERS_STAMP.name, orders_stamp(project))
    print_table(report.tables["final"])
    print(f"Wrote {ORDERS / 'report.html'}.")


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
