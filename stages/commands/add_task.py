from pathlib import Path
from typing import Annotated

from typer import Argument

from logitbank.stages.commands.write_dvc import write_dvc


def add_task(task: Annotated[Path, Argument(help="A folder with a qa.csv.")]) -> None:
    """Append a task to the project. `dvc repro` then trains the new step alone."""
    from logitbank.cache.errors import LogitbankError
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
