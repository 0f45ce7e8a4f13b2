import logging

from logitbank.stages.options import BankFolder

log = logging.getLogger(__name__)


def survey(bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    from logitbank.cache.bank import Bank, project_home
    from logitbank.cache.files import write_json
    from logitbank.cache.keys import digest
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.encoder import EncoderSpec
    from logitbank.pipeline.teachers.vlm import VlmSpec
    from logitbank.stages.project import graph
    from logitbank.stages.project.code_stamps import code_stamps
    from logitbank.stages.project.frozen import require_frozen_settings
    from logitbank.stages.project.layout import INPUTS, Project

    project, opened = Project.open(), Bank(bank)
    require_frozen_settings(project)
    graph.require_current_graph(project)
    # DVC trusts a file's size and date, so it watches these digests and not the files themselves.
    stamps = {graph.code_stamp(kind): stamp for kind, stamp in code_stamps().items()}
    for step in project.steps:
        if not step.frozen:
            task = read_task(step.task_folder, opened)
            task.split("train")
            if all(row.split != "test" for row in task.rows):
                log.warning("%s has no test rows, so the results will leave it out", step.task.name)
            rows = [[row.image, row.key, row.answer, row.split] for row in task.rows]
            stamps[graph.task_stamp(step)] = digest(rows)

    features, teacher = project.params.features, project.params.teacher
    encoder = EncoderSpec.find(project.locate(features.encoder), features.grid, opened)
    stamps[INPUTS / "encoder.json"], stamps[INPUTS / "teacher.json"] = digest(encoder.recipe), ""
    if project.uses_vlm:
        vlm = VlmSpec.find(project.locate(teacher.model), teacher.prompt, teacher.precision, opened)
        stamps[INPUTS / "teacher.json"] = digest(vlm.recipe)
    for path, stamp in stamps.items():
        write_json(path, {"fingerprint": stamp})
    opened.register(project_home())
