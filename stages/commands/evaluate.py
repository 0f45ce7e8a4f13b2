from logitbank.stages.options import Step


def evaluate(step: Step) -> None:
    """Score a step's students on the held-out rows of every task so far."""
    from logitbank.stages.continual.evaluation import write_evaluation
    from logitbank.stages.continual.project import Project

    write_evaluation(Project.open().step(step))
