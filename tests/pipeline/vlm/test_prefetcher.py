"""Reading images while the model works."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import wait_until

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm import images


@pytest.mark.parametrize("name", ["idefics3", "instructblip"])
def test_images_are_read_once_and_off_the_models_thread(
    name, task, bank, model_folder, monkeypatch
):
    readers, load = [], images.load_image
    monkeypatch.setattr(
        images, "load_image", lambda row: readers.append(threading.get_ident()) or load(row)
    )
    spec, rows = VlmSpec.find(str(model_folder(name))), read_task(task).rows
    cells, _ = fill(TeacherPass(spec, rows, ["yes", "no"]), bank)
    # Seven frames, and the drawn image that later passes are compared on.
    assert len(readers) == 8 and threading.get_ident() not in readers
    np.testing.assert_allclose(cells.read(), spec.load().score(rows, ["yes", "no"]), atol=2e-3)
    with pytest.raises(LogitbankError, match="changed after the task was read"):
        fill(TeacherPass(spec, [replace(rows[0], image_key=32 * "0")], ["no"]), bank)


def test_it_reads_no_further_ahead_than_its_bytes_hold(task, monkeypatch):
    monkeypatch.setattr(images, "MOST_BYTES", 300)
    read, frames = [], [frame[0] for frame in by_frame(read_task(task).rows)]
    ahead = images.Prefetcher(lambda image: read.append(1) or {"x": torch.ones(25)}, "cpu")
    ahead.expect(frames)
    for taken, row in enumerate(frames, 1):
        ahead.take(row)
        wait_until(lambda: len(read) == min(taken + 3, len(frames)))  # noqa: B023
        assert len(ahead._started) <= 3
