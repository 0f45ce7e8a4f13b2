def write_dvc() -> None:
    """Bring dvc.yaml up to date with the tasks in params.yaml."""
    from logitbank.stages.project.graph import write_graph
    from logitbank.stages.project.project import Project

    write_graph(Project.open())
