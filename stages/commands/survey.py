from logitbank.stages.options import BankFolder


def survey(bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    from logitbank.stages.continual.freezing import require_frozen_steps, require_retired_tasks_gone
    from logitbank.stages.continual.graph import require_current_graph, stages
    from logitbank.stages.continual.project import Project
    from logitbank.stages.continual.surveying import write_stamps
    from logitbank.stages.project.params import is_study
    from logitbank.stages.project.pins import pin_project, pin_study

    if is_study():
        from logitbank.stages.lvlm import graph, surveying
        from logitbank.stages.lvlm.project import LvlmProject, keep_inputs_out_of_git

        study = LvlmProject.open(bank)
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
