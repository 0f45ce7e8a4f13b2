from logitbank.stages.options import BankFolder


def survey(bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    from logitbank.stages.project.frozen import require_frozen_settings
    from logitbank.stages.project.graph import require_current_graph, stages
    from logitbank.stages.project.params import is_study
    from logitbank.stages.project.pins import pin_project, pin_study
    from logitbank.stages.project.project import Project
    from logitbank.stages.project.surveying import write_stamps

    if is_study():
        from logitbank.stages.study import graph, surveying
        from logitbank.stages.study.study import Study

        study = Study.open(bank)
        require_current_graph(graph.stages(study.params.demo))
        pin_study(study)
        return surveying.write_stamps(study)
    project = Project.open()
    require_frozen_settings(project)
    require_current_graph(stages(project))
    pin_project(project, opened := project.bank(bank))
    write_stamps(project, opened)
