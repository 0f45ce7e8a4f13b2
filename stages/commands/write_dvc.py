from pathlib import Path


def write_dvc() -> None:
    """Bring dvc.yaml up to date with the tasks in params.yaml."""
    from logitbank.stages.continual.graph import save_graph, write_graph
    from logitbank.stages.continual.project import Project
    from logitbank.stages.lvlm.graph import stages
    from logitbank.stages.lvlm.project import keep_inputs_out_of_git, study_params
    from logitbank.stages.project.params import is_study

    if is_study():
        keep_inputs_out_of_git(params := study_params())
        return save_graph(Path(), stages(params.demo), {})
    project = Project.open()
    project.keep_inputs_out_of_git()
    write_graph(project)
