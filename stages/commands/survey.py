from logitbank.stages.options import BankFolder


def survey(bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    from logitbank.stages.project.frozen import require_frozen_settings
    from logitbank.stages.project.graph import require_current_graph
    from logitbank.stages.project.project import Project
    from logitbank.stages.project.surveying import write_stamps

    project = Project.open()
    require_frozen_settings(project)
    require_current_graph(project)
    write_stamps(project, project.bank(bank))
