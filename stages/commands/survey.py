from logitbank.stages.options import BankFolder


def survey(bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    from logitbank.stages.project.freezing import require_frozen_steps, require_retired_tasks_gone
    from logitbank.stages.project.graph import require_current_graph, stages
    from logitbank.stages.project.params import is_study
    from logitbank.stages.project.pins import pin_project, pin_study
    from logitbank.stages.project.project import Project
    from logitbank.stages.project.surveying import write_stamps

    if is_study():
        from logitbank.stages.study import graph, surveying
        from logitbank.stages.study.study import Study, keep_inputs_out_of_git

        study = Study.open(bank)
        keep_inputs_out_of_git(study.params)
        require_current_graph(graph.stages(study.params.demo))
        pin_study(study)
        return surveying.write_stamps(study)
    project = Project.open()
    project.keep_inputs_out_of_git()
    require_retired_tasks_gone(project)
    require_frozen_steps(project)
    require_current_graph(stages(project))
    pin_project(project, opened := project.bank(bank))
    write_stamps(project, opened)
