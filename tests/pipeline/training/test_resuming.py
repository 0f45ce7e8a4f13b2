"""A run that release 0.1.0 left unfinished goes on, to the weights of an unbroken one."""

from unittest import mock

import pytest
from safetensors.torch import load_file, save_file
from streams import STUDENT, leave_unfinished, made_up_task, run_on

from logitbank.cache.bank import Bank
from logitbank.cache.files import read_json, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.lvlm.settings import TuningSettings
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training import loop


def rewrite_in_version_1(folder, losses=None):
    """That version kept no random generator."""
    about, file = read_json(folder / "epoch.json"), folder / "epoch.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "random/" not in k}, file)
    record = {"losses": losses or about["losses"], "held_images": about["held_images"]}
    write_sealed(folder / "epoch.json", record | {"tensors": file_digest(file)}, 1)


def assert_it_ends_as(unbroken, run, bank, steps_left):
    with mock.patch.object(loop, "train_step", wraps=loop.train_step) as step:
        resumed = run.finished(bank)
    assert step.call_count == steps_left and resumed.files == unbroken.files
    assert resumed.about["losses"] == pytest.approx(unbroken.about["losses"])


def test_a_students_record_had_a_loss_for_each_epoch(bank):
    student = STUDENT.model_copy(update={"dropout": 0.1})
    run = run_on(made_up_task(0), bank, student=student, epochs=4, batch_size=16).shared_start
    unbroken = run.finished(Bank("other"))
    rewrite_in_version_1(leave_unfinished(run, bank, steps=6), unbroken.about["losses"][:2])
    assert_it_ends_as(unbroken, run, bank, steps_left=6)


def test_an_adapters_record_had_a_loss_for_each_step(bank, task, model_folder):
    base, rows = VlmSpec.find(str(model_folder("llava"))), read_task(task).split("train")
    run = Tuning(base, "lora", TuningSettings(epochs=3, rank=4), 0, rows, [])
    unbroken = run.finished(Bank("other"))
    rewrite_in_version_1(leave_unfinished(run, bank, steps=3))
    assert_it_ends_as(unbroken, run, bank, steps_left=3)
