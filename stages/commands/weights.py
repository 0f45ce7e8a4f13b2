from logitbank.stages.options import Step


def weights(step: Step) -> None:
    """Work out the weight of each teacher, from the stores and the answer counts."""
    from logitbank.stages.continual.project import Project
    from logitbank.stages.continual.runs import StepRuns

    StepRuns(Project.open().step(step)).write_weights()
