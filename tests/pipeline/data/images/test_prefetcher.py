"""Reading images while the model works."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import wait_until

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.pipeline.data.images import prefetcher
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring.features import Encoders
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec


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


def test_it_reads_no_further_ahead_than_its_bytes_hold(task, monkeypatch):
    monkeypatch.setattr(prefetcher, "MOST_BYTES", 300)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    read, frames = [], [frame[0] for frame in by_frame(read_task(task).rows)]
    ahead = prefetcher.Prefetcher(lambda *_: read.append(1) or {"x": torch.ones(25)})
    ahead.expect(frames)
    for taken, row in enumerate(frames, 1):
        ahead.take(row)
        wait_until(lambda: len(read) == min(taken + 3, len(frames)))  # noqa: B023
        assert len(ahead._started) <= 3


def test_an_image_is_decoded_once_for_all_its_views(task, bank, model_folder, monkeypatch):
    read, load = [], prefetcher.load_image
    monkeypatch.setattr(
        prefetcher, "load_image", lambda row: read.append(threading.get_ident()) or load(row)
    )
    spec, rows = EncoderSpec.find(str(model_folder("dinov2")), grid=2), read_task(task).rows
    frames = [frame[0] for frame in by_frame(rows)]
    # One view has a frame already, which the others must not go without.
    fill(TeacherPass.of_images(replace(spec, view=1), frames[:1]), bank)
    files = Encoders(spec, None, views=2).write(rows, Path("features.h5"), bank)
    # Each view by itself would read all seven frames, and the drawn image.
    assert len(read) < 20 and threading.get_ident() not in read
    for view, file in enumerate(files):
        alone = replace(spec, view=view).load().score(frames, ["patches"])[:, 0]
        found = Features(file).read([frame.image_key for frame in frames])
        np.testing.assert_allclose(found, alone, atol=1e-5)
    assert len({Features(file).checksum for file in files}) == 3
