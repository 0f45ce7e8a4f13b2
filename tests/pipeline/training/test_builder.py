"""The library trains a student with no project."""

from collections import Counter
from pathlib import Path

from helpers import contents

from logitbank.pipeline import api
from logitbank.pipeline.methods import LmtPlusPlus
from logitbank.pipeline.scoring.publishing import cache_features
from logitbank.pipeline.settings import StudentSettings, TrainSettings
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.training.builder import Learner, RunBuilder
from logitbank.pipeline.training.targets import CachedVlm


def test_two_steps_give_the_projects_very_bytes(finished_project, model_folder, bank):
    encoder = EncoderSpec.find(str(model_folder("resnet")), grid=2)
    settings = StudentSettings(width=16, heads=2), TrainSettings(epochs=2, batch_size=8)
    counts, students, vlm = Counter(), [], None
    for step, name in enumerate("ab", 1):
        rows = api.read_task(finished_project / "tasks" / name).split("train")
        counts.update(row.answer for row in rows)
        cache_features(encoder, rows, Path(f"{name}.h5"), bank)
        builder = RunBuilder(rows, Path(f"{name}.h5"), counts, *settings)
        learner = Learner(LmtPlusPlus, LmtPlusPlus.Options(), 0, tuple(students), Path("past"))
        if step > 1:
            answers = sorted(counts)
            store = api.cache_llm(rows, answers, model_folder("idefics3"), "vlm", bank=bank.root)
            vlm = CachedVlm(store, rows, {answer: answer for answer in answers})
            builder.cache_past_students(learner, bank)
        students.append(builder.run(learner, vlm).finished(bank).folder)

        # The project adds a copy of the encoder.
        theirs = contents(finished_project / f"work/step-{step}/models/lmt++/seed-0")
        assert contents(students[-1]) == {p: c for p, c in theirs.items() if len(p.parts) == 1}
