def write_dvc() -> None:
    """Bring dvc.yaml up to date with the tasks in params.yaml."""
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.dvc_yaml import write_graph
    from logitbank.stages.project.links import link_outputs_to_cache

    project = open_project()
    project.keep_inputs_out_of_git()
    write_graph(project)
    link_outputs_to_cache()
