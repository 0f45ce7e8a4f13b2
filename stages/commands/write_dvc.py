from pathlib import Path


def write_dvc() -> None:
    """Bring dvc.yaml up to date with the tasks in params.yaml."""
    from logitbank.stages.project.graph import save_graph, write_graph
    from logitbank.stages.project.params import is_study
    from logitbank.stages.project.project import Project
    from logitbank.stages.study.graph import stages
    from logitbank.stages.study.study import keep_inputs_out_of_git, study_params

    if is_study():
        keep_inputs_out_of_git(params := study_params())
        return save_graph(Path(), stages(params.demo), {})
    project = Project.open()
    project.keep_inputs_out_of_git()
    write_graph(project)
