"""A held-out video is stopped however it is disguised, and sound tasks are not."""

import io
import random
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import make_task, write_csv
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.check import find_leaks, require_no_leaks
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.splits import likeness
from logitbank.pipeline.data.splits.likeness import repeats, signature_of
from logitbank.pipeline.data.task import OVERLAP_NOTE, read_task
from logitbank.pipeline.importers.split_task import lines_of, with_validation

NAMES = ["VID74", "vid74", "VID74.mp4", "VID074", "video74", "74", "Video_0074.MTS", "vid 74"]
COLUMNS = ["group", "video", "Video ID", "patient_id", "case", "path", None]


def video(seed, frames, change=0.5):
    """Textured scenes within an endoscope's circle. With a `change` of 1, they are unrelated."""
    chance = np.random.default_rng(seed)
    y, x = np.mgrid[-1:1:48j, -1:1:64j]
    scene = chance.normal(size=(12, 16, 3))
    for _ in range(frames):
        scene = (1 - change**2) ** 0.5 * scene + change * chance.normal(size=scene.shape)
        small = Image.fromarray((128 + 40 * scene).clip(0, 255).astype(np.uint8))
        yield Image.fromarray(np.array(small.resize((64, 48))) * (x**2 + y**2 < 1.2)[..., None])


def saved_again(image, chance):
    if chance.random() < 0.5:
        image = image.resize(chance.choice([(48, 36), (96, 96), (160, 90)]))
    if chance.random() < 0.3:
        image = ImageOps.expand(image, (0, image.height // 6))
    image = ImageEnhance.Brightness(image).enhance(chance.choice([1, 0.8, 1.1]))
    kind = chance.choice(["PNG", "JPEG", "WEBP", "BMP"])
    image.save(content := io.BytesIO(), kind, quality=chance.randint(60, 95))
    return Image.open(content).convert("RGB")


def write_task(folder, videos, column):
    """Each video is a name, a split and its frames. `path` puts the name in the images' paths."""
    rows = []
    for name, split, frames in videos:
        for n, frame in enumerate(frames):
            place = f"video{re.search('[0-9]+', name)[0]}/" if column == "path" else ""
            image = folder / f"{place}{digest([name, split, n]).replace('0', 'x')[:10]}.png"
            image.parent.mkdir(parents=True, exist_ok=True)
            frame.save(image, compress_level=0)
            row = {"image": image.relative_to(folder), "question": "Q?", "answer": "a"}
            rows.append(row | {"split": split} | ({column: name} if column in COLUMNS[:5] else {}))
    write_csv(folder / "qa.csv", rows)
    return read_task(folder)


@pytest.mark.parametrize("seed", range(40))
def test_every_disguise_of_a_held_out_video_is_stopped(seed):
    chance = random.Random(seed)
    frames = list(video([seed, 0], 24, change=0.3))
    columns = {task: chance.choice(COLUMNS) for task in ("first", "second")}
    tested_in, leaked_into = chance.choices(list(columns), k=2)
    keeps_name = columns[tested_in] and columns[leaked_into] and chance.random() < 0.5
    # Where the name is left to give it away, the frames are from a part that looks different.
    leaked = list(video([seed, 1], 12)) if keeps_name else frames[chance.randint(0, 1) :: 2]
    leaked = [saved_again(frame, chance) for frame in leaked]
    name = chance.choice(NAMES) if keeps_name else chance.choice(["VID9", "VID2", "export 5"])
    videos = {
        task: [
            (f"VID{10 * n + number}", split, list(video([seed, 2, n, number], 12)))
            for number, split in enumerate(["train", "train", "test"], 1)
        ]
        for n, task in enumerate(columns)
    }
    videos[tested_in].append((chance.choice(NAMES), "test", frames[::2]))

    def written(root):
        return [write_task(Path(root, task), videos[task], columns[task]) for task in columns]

    require_no_leaks(written("sound"))
    videos[leaked_into].append((name, chance.choice(["train", "unlabelled"]), leaked))
    with pytest.raises(LogitbankError, match="scores would be too high"):
        require_no_leaks(tasks := written("leaky"))
    Path("leaky", tested_in, OVERLAP_NOTE).touch()
    declared = find_leaks([read_task(task.folder) for task in tasks])
    assert not any(leaks.errors for leaks in declared)
    assert declared[list(columns).index(tested_in)].allowed


def rows_of(images, name, group=""):
    return [
        Row(Path(), f"{name}{n}", digest([name, n]), "", group=group, signature=signature_of(image))
        for n, image in enumerate(images)
    ]


def test_each_copy_is_paired_with_its_own_image():
    images, chance = list(video(0, 60, change=1)), random.Random(0)
    copies = rows_of([saved_again(image, chance) for image in images[:20]], "copy")
    pairs = repeats(copies, rows_of(images, "image"))
    assert {(a.image, b.image) for a, b in pairs} == {(f"copy{n}", f"image{n}") for n in range(20)}


def test_a_few_look_alikes_pass_but_not_a_video_among_many():
    trained, tested = (rows_of(video(n, 300, change=1), name) for n, name in enumerate("ab"))
    frames = list(video(2, 24))
    trained += rows_of(frames[::2], "even")
    assert repeats([*tested, *rows_of(frames[1::2], "odd")], trained) == []
    pairs = repeats([*tested, *rows_of(frames[1::2], "odd", group="one")], trained)
    assert len(pairs) >= 10 and {row.group for row, _ in pairs} == {"one"}


def test_a_short_clip_of_a_long_test_video_is_found():
    frames = list(video(0, 300))
    assert repeats(rows_of(frames[::2], "test"), rows_of(frames[101:113:2], "clip"))


def test_a_large_task_is_sampled_but_compared_with_every_image(monkeypatch):
    monkeypatch.setattr(likeness, "MOST_LOOKED_UP", 10)
    images = list(video(0, 400, change=1))
    assert len(repeats(rows_of(images[:40], "copy"), rows_of(images, "image"))) >= 10


def test_blank_and_plain_pictures_are_no_evidence():
    def plain(shade):
        image = Image.new("RGB", (64, 64), (shade, 0, 0))
        image.paste("white", (8, 8, 20, 20))
        return image

    assert repeats(*(rows_of(map(plain, range(n, 60, 2)), f"{n}") for n in (0, 1))) == []


def test_an_outline_that_all_the_images_have_is_no_evidence():
    def within_a_circle(seed):
        chance, image = random.Random(seed), Image.new("RGB", (96, 96))
        pen = ImageDraw.Draw(image)
        pen.ellipse([2, 2, 94, 94], (chance.randrange(150, 220), 80, 80))
        for colour in ("green", "blue"):
            pen.circle([chance.randrange(15, 80) for _ in "xy"], chance.randrange(8, 18), colour)
        return image

    rows = rows_of(map(within_a_circle, range(100)), "drawn")
    assert repeats(rows[:20], rows[20:]) == []


@pytest.mark.parametrize("domain", range(3))
def test_drawn_scenes_with_the_same_tools_in_the_same_corners_are_no_leak(domain):
    rows = read_task(make_task(Path("task"), domain, train=50, val=0, test=20)).rows
    frames = [frame[0] for frame in by_frame(rows)]
    assert not any(repeats(frames[-n:], frames[:m]) for n in (5, 10, 20) for m in (20, 30, 50))


def test_the_closest_image_is_the_one_that_a_loop_finds():
    ours, theirs = ([signature_of(image) for image in video(0, 30)][n::2] for n in (0, 1))
    signs = dict(zip([*ours, *theirs], likeness._signs([*ours, *theirs]).tolist(), strict=True))

    def agreement(one, other):
        return sum(a * b for a, b in zip(signs[one], signs[other], strict=True))

    expected = [max(theirs, key=lambda other: agreement(one, other)) for one in ours]
    assert [theirs[n] for n in likeness._closest(tuple(ours), tuple(theirs))[0]] == expected


@pytest.mark.parametrize("name", ["", "export 5"])
def test_validation_rows_are_drawn_without_their_videos_unnamed_frames(name):
    videos = {f"VID{n}": list(video(n, 24, change=0.3)) for n in (1, 2, 3)}
    labelled = [(v, "test" if v == "VID3" else "train", f[::2]) for v, f in videos.items()]
    kept = {}
    for source in ("VID1", "VID2"):
        frames = [(name, "unlabelled", videos[source][1::2])]
        lines = lines_of(write_task(Path(source), labelled + frames, "group"))
        rows = [row for row, _ in with_validation(lines, 0.5, seed=0)]
        (validated,) = {row.group for row in rows if row.split == "val"}
        kept[source == validated] = sum(row.split == "unlabelled" for row in rows)
    assert kept == {True: 0, False: 12}
