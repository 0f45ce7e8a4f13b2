"""`average-orders`: a project's study in several orders of its tasks."""

import math
import random
from dataclasses import replace

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.report.results import Results
from logitbank.stages.continual.gathering import gather_results
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.set_up import set_up
from logitbank.stages.continual.trials import Trial


def orders_of(tasks: int, count: int) -> list[tuple[int, ...]]:
    """The given order and its rotations, which put each task in each place, and then drawn ones."""
    if count > math.factorial(tasks):
        raise LogitbankError(f"{tasks} tasks have only {math.factorial(tasks)} orders.")
    orders = dict.fromkeys(tuple((n + turn) % tasks for n in range(tasks)) for turn in range(tasks))
    chance = random.Random(0)
    while len(orders) < count:
        orders[tuple(chance.sample(range(tasks), tasks))] = None
    return list(orders)[:count]


def results_in_orders(project: ContinualProject, count: int) -> list[Results]:
    tasks, document = project.params.tasks, project.params.model_dump()
    if project.params.frozen_steps:
        raise LogitbankError("A task is retired, so the tasks cannot be learnt in another order.")
    trials = [
        Trial.of(project, document | {"tasks": [document["tasks"][n] for n in order]})
        for order in orders_of(len(tasks), count)
    ]
    with project.workers() as workers:
        found = {id(trial): results for trial, results in workers.map(_results, trials)}
    settings = set_up(project)
    return [replace(found[id(trial)], set_up=settings) for trial in trials]


def _results(trial: Trial) -> Results:
    with trial.run() as project:
        return gather_results(project)
