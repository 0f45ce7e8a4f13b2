def write_dvc() -> None:
    """Bring dvc.yaml and .gitignore up to date with params.yaml and this release."""
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.common_stages import keep_data_out_of_git
    from logitbank.stages.project.dvc_yaml import write_graph
    from logitbank.stages.project.links import undo_links

    project = open_project()
    keep_data_out_of_git(project)
    write_graph(project)
    undo_links()
