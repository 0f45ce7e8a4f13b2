"""Small tasks, a teacher whose every score can be worked out, and ways to do damage."""

import csv
import json
import os
import re
import shutil
import sys
import time
import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from logitbank.cache.keys import digest
from logitbank.pipeline.data.demo import DOMAINS, draw_task
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec

NAMES = ["ant", "bee", "cat", "dog"]  # of the images that a table is about
REPOSITORY = Path(__file__).parent.parent
KEY = "sk-not/a-real-key"
needs_bfloat16 = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="the processor has no bfloat16"
)


def make_task(folder, domain=0, train=4, val=1, test=2):
    draw_task(folder, DOMAINS[domain], {"train": train, "val": val, "test": test})
    return folder


def noise_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)).save(path)


def save(name, document):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(document))
    return name


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def alternating_rows(folder, questions, **columns):
    """Two frames, whose rows alternate."""
    for n in range(2):
        noise_image(folder / f"{n}.png", n)
    pairs = [{"image": f"{n}.png", "question": q} for q in questions for n in (0, 1)]
    write_csv(folder / "qa.csv", [pair | {"answer": "no", **columns} for pair in pairs])
    return read_task(folder).rows


def edit_rows(task, change):
    write_csv(task / "qa.csv", change(read_csv(task / "qa.csv")))


def list_unlabelled(task, count=2, seed=100, **columns):
    """New images of noise, in the task's unlabelled.csv."""
    images = [f"more/{letter}.png" for letter in "abcdefgh"[:count]]
    for n, image in enumerate(images):
        noise_image(Path(task, image), [seed, n])
    write_csv(Path(task, "unlabelled.csv"), [{"image": image, **columns} for image in images])


def drifting_scenes(seed, count):
    """Pictures that drift from each to the next, as a video's frames do."""
    chance = np.random.default_rng(seed)
    scene = chance.normal(size=(6, 8, 3))
    for _ in range(count):
        scene = 0.8 * scene + 0.6 * chance.normal(size=scene.shape)
        yield Image.fromarray((128 + 40 * scene).clip(0, 255).astype(np.uint8)).resize((64, 48))


def made_up_rows(frames, questions=2):
    return [
        Row(Path("task"), f"{frame}.png", digest(frame), f"question {n}", "a")
        for frame in frames
        for n in range(questions)
    ]


def true_scores(rows, answers, version=1):
    cells = [[zlib.crc32(f"{version}{r.key}{a}".encode()) for a in answers] for r in rows]
    return (1 + np.array(cells) % 4096 / 128).astype(np.float32)


@dataclass(frozen=True)
class KnownTeacher(TeacherSpec, Teacher):
    """Writes each load and call to `log`, so that they can be counted across processes."""

    log: Path
    version: int = 1
    seconds: float = 0.0
    interrupt_after: int | None = None
    name = "known"
    quantity = "loss"
    call_size = CallSize(rows=2, gpu_rows=2)
    tolerance, reads_images = 0.0, False

    @property
    def recipe(self):
        return {"kind": "known", "version": self.version}

    def load(self):
        self._note("load", 0)
        return self

    def score(self, rows, answers):
        if len(self.noted("score")) == self.interrupt_after:
            raise KeyboardInterrupt
        time.sleep(self.seconds)
        self._note("score", len(rows) * len(answers))
        return true_scores(rows, answers, self.version)

    def noted(self, event):
        """The process and the cells of each such event."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [(int(p), int(n)) for kind, p, n in map(str.split, lines) if kind == event]

    @property
    def cells(self):
        return sum(cells for _, cells in self.noted("score"))

    def _note(self, event, cells):
        with self.log.open("a") as file:
            file.write(f"{event} {os.getpid()} {cells}\n")


def rewrite_keeping_size_and_date(path, content):
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    path.chmod(0o644)
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_bit(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(where * len(content))] ^= 0x10
    rewrite_keeping_size_and_date(path, bytes(content))


def cut(path):
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


DAMAGE = {"flip": flip_bit, "cut": cut, "delete": Path.unlink}


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in files_in(folder)}


def holding(traces, *folders):
    """The files in which a search of the bytes finds any of the traces."""
    pattern = re.compile(b"|".join(map(re.escape, traces)))
    return [
        f for folder in folders for f in files_in(Path(folder)) if pattern.search(f.read_bytes())
    ]


def training_keys(task):
    found = read_task(task)
    rows = [*found.split("train"), *found.unlabelled]
    return {key.encode() for row in rows for key in (row.key, row.image_key)}


def replace_images(task, seed, pattern="train-*"):
    """With other pictures under the same names, as when they are made anonymous."""
    for n, image in enumerate(sorted(Path(task, "images").glob(pattern))):
        size = Image.open(image).size
        noise_image(image, [seed, n])
        # At the old size, so that the rows' boxes still fit.
        Image.open(image).resize(size).save(image)


@contextmanager
def interrupted_after(changes):
    """Ctrl-C, just before the product renames or deletes a file for this many times more."""
    counted, left = {}, [changes]

    def counting(name):
        def call(*arguments, **options):
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("logitbank") and not caller.endswith("leases"):
                left[0] -= 1
                if left[0] == -1:
                    raise KeyboardInterrupt
            return counted[name](*arguments, **options)

        return call

    with ExitStack() as patches:
        for owner, name in ((Path, "replace"), (Path, "unlink"), (shutil, "rmtree")):
            counted[name] = getattr(owner, name)
            patches.enter_context(mock.patch.object(owner, name, counting(name)))
        yield


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


WARNING = "Splits overlap, so scores may be too high."


def assert_every_table_says(folder, text):
    """Every table of scores."""
    about = {"splits": "How each task was split", "sizes": "The size of", "set-up": "How the study"}
    tables = [file for file in (folder / "tables").iterdir() if file.stem not in about]
    assert {file.suffix for file in tables} == {".csv", ".md", ".tex"}
    assert [file.name for file in tables if text not in file.read_text()] == []
    page = (folder / "report.html").read_text()
    sections = page.replace("<details><summary>", "<h2>").split("<h2>")
    scores = [own for own in sections if not own.startswith(tuple(about.values()))]
    assert all(text in section for section in scores if "<table>" in section)


def rows_to_tune_on(folder):
    """One of the frames is wider than high, which Qwen-VL keeps."""
    task = make_task(folder, train=3)
    Image.open(task / "images/train-000.png").resize((96, 48)).save(task / "images/train-000.png")
    return [row for frame in by_frame(read_task(task).split("train")) for row in frame[:2]]
