from logitbank.stages.options import Step


def evaluate(step: Step) -> None:
    """Score a step's students on the held-out rows of every task so far."""
    import json

    from logitbank.cache.features import Features
    from logitbank.cache.files import write_bytes
    from logitbank.pipeline.checkpoint import Checkpoint
    from logitbank.pipeline.metrics import accuracy, macro_f1
    from logitbank.pipeline.students.loading import load_student, logits_of
    from logitbank.stages.project.layout import Project

    here = Project.open().step(step)
    held_out = [
        ({"task": earlier.number, "split": split}, rows, Features(earlier.features(split)))
        for earlier in here.so_far
        for split in earlier.held_out
        if (rows := earlier.rows(split))
    ]
    records = []
    for method, seed in here.project.runs:
        checkpoint = Checkpoint(here.model(method.name, seed))
        student = load_student(checkpoint)
        for which, rows, features in held_out:
            checkpoint.require_encoder(features)
            predicted = [student.answers[n] for n in logits_of(student, rows, features).argmax(1)]
            truth = [row.answer for row in rows]
            scores = {
                "accuracy": accuracy(truth, predicted),
                "macro_f1": macro_f1(truth, predicted),
            }
            # Without the rows themselves, so that this file can outlive them.
            run = {"method": method.name, "seed": seed}
            records.append({**run, **which, **scores, "predictions": predicted})
    write_bytes(here.evaluation_file, json.dumps(records).encode())
