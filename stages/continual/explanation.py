"""What a run's teachers, and the student that they taught, make of one row."""

import numpy as np
import pandas as pd
from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.matrix import reader
from logitbank.cache.store import Store
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods import LmtPlusPlus
from logitbank.pipeline.report.figures import TeacherLogits, logits_table
from logitbank.pipeline.students.attention import Look
from logitbank.pipeline.students.factory import attention_of, load_student, logits_of
from logitbank.stages.continual.runs import builder_of, weighted_run
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.teachers import teachers_of


def explained(
    row: Row, step: Step, name: str | None, seed: int | None
) -> tuple[pd.DataFrame, Image]:
    """For the method `name` and a seed: a table of each teacher's and the student's logits.

    With it comes the row's image, which shows where the student looked if it can say.
    """
    params = step.project.params
    name = name or (LmtPlusPlus.name if LmtPlusPlus.name in params.methods else params.methods[0])
    seed = params.seeds[0] if seed is None else seed
    if name not in params.methods or seed not in params.seeds:
        raise LogitbankError(f"params.yaml lists no run of {name} with seed {seed}.")
    method = step.project.methods[params.methods.index(name)]
    run = weighted_run(step, builder_of(step), method, seed)
    checkpoint = step.checkpoint(name, seed)
    if checkpoint.run != run.key:
        raise LogitbankError(f"{checkpoint.folder} was trained otherwise. Run `dvc repro` first.")
    place = list(run.rows).index(row)
    names = [f"student of step {n}" for n in method.past_steps(step.number)]
    if method.uses_vlm:
        frozen = [Store(teacher.paths.train).teacher["name"] for teacher in teachers_of(step)]
        # One model may teach twice, with two prompts.
        names += [
            model if frozen.count(model) == 1 else f"{model} ({n})"
            for n, model in enumerate(frozen, 1)
        ]
    teachers = [
        TeacherLogits(
            name,
            float(weights[place]),
            pd.Series(reader(targets.logits)[np.array([place])][0], list(targets.answers), float),
        )
        for name, (weights, targets) in zip(names, run.teachers, strict=False)
    ]
    student, features = load_student(checkpoint), Features(step.features("train"))
    logits = pd.Series(logits_of(student, [row], features)[0], student.answers, float)
    picture = load_image(row)
    if (attention := attention_of(student, [row], features)) is not None:
        picture = Look.of(attention[0], picture).picture(row.box)
    return logits_table(teachers, logits, run.distill.temperature), picture
