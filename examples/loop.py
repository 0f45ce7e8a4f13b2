"""A plain PyTorch loop on a cached teacher: `python loop.py TASK TEACHER`."""

import sys

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from logitbank.pipeline.api import WithLogits, cache_llm, distillation_loss, load_image, read_task


def main(folder: str, teacher: str) -> None:
    task = read_task(folder)
    rows, answers = task.split("train"), task.answers()
    # Only the first run pays for the teacher.
    store = cache_llm(rows, answers, teacher, "teacher.zarr")

    # These stand in for your own dataset and model.
    questions = sorted({row.question for row in rows})
    pixels = torch.tensor(np.stack([load_image(row).resize((8, 8)) for row in rows])) / 255
    asked = torch.eye(len(questions))[[questions.index(row.question) for row in rows]]
    labels = torch.tensor([answers.index(row.answer) for row in rows])
    dataset = TensorDataset(torch.cat([pixels.flatten(1), asked], dim=1), labels)
    student = torch.nn.Linear(8 * 8 * 3 + len(questions), len(answers))

    taught = WithLogits(dataset, rows, store, answers=answers)
    optimiser = torch.optim.Adam(student.parameters(), lr=0.01)
    for epoch in range(1, 21):
        total = 0.0
        for (inputs, truth), teacher_logits in DataLoader(taught, batch_size=32, shuffle=True):
            logits = student(inputs)
            loss = 0.8 * cross_entropy(logits, truth) + 0.2 * distillation_loss(
                logits, teacher_logits
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() * len(truth)
        print(f"epoch {epoch}: loss {total / len(rows):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
