"""Reading images while the model works."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring.filling import TeacherPass, fill
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm import prefetcher


@pytest.mark.parametrize("name", ["idefics3", "instructblip"])
def test_images_are_read_once_and_off_the_models_thread(
    name, task, bank, model_folder, monkeypatch
):
    readers, load = [], prefetcher.load_image
    monkeypatch.setattr(
        prefetcher, "load_image", lambda row: readers.append(threading.get_ident()) or load(row)
    )
    spec, rows = VlmSpec.find(str(model_folder(name))), read_task(task).rows
    cells, _ = fill(TeacherPass(spec, rows, ["yes", "no"]), bank)
    # Seven frames, and the drawn image that later passes are compared on.
    assert len(readers) == 8 and threading.get_ident() not in readers
    np.testing.assert_allclose(cells.read(), spec.load().score(rows, ["yes", "no"]), atol=2e-3)
    with pytest.raises(LogitbankError, match="changed after the task was read"):
        fill(TeacherPass(spec, [replace(rows[0], image_key=32 * "0")], ["no"]), bank)
