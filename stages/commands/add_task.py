from pathlib import Path
from typing import Annotated

from typer import Argument


def add_task(task: Annotated[Path, Argument(help="A folder with a qa.csv.")]) -> None:
    """Append a task to the project. `dvc repro` then trains the new step alone."""
    from logitbank.cache.errors import LogitbankError
    from logitbank.stages.continual.graph import write_graph
    from logitbank.stages.continual.project import Project
    from logitbank.stages.project.layout import PARAMS
    from logitbank.stages.project.params import load_yaml, save_yaml
    from logitbank.stages.project.scaffold import task_entry

    project, document = Project.open(), load_yaml(PARAMS)
    for step in project.steps:
        if not step.frozen and step.task_folder == task.resolve():
            raise LogitbankError(f"{task} is the task of step {step.number} already.")
    entry = task_entry(project.root, task, [step.task.name for step in project.steps])
    document["tasks"].append(entry)
    save_yaml(PARAMS, document)
    project = Project.open()
    project.keep_inputs_out_of_git()
    write_graph(project)
    print(f"{entry['name']} is step {len(document['tasks'])}. Next: dvc repro")
