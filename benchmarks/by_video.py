"""A stream with the same questions on new videos: a task for each training video of one task.

A video's validation rows stay with it. The frames of the other videos, such as the test video, are
dealt out in turn, so that each task is tested on an equal part of them.
"""

import argparse
from pathlib import Path

from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.importers.split_task import lines_of, write_tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="a task whose groups are videos")
    parser.add_argument("--out", type=Path, required=True, help="the folder of the new tasks")
    given = parser.parse_args()
    task = read_task(given.task)
    videos = sorted({row.group for row in task.split("train")})
    frames = sorted({row.image for row in task.rows if row.group not in videos})
    dealt = {image: videos[n % len(videos)] for n, image in enumerate(frames)}
    lines = [(row, cells) for row, cells in lines_of(task) if row.answer]
    parts = {
        given.out / f"{n}-video": [
            (row, cells) for row, cells in lines if dealt.get(row.image, row.group) == video
        ]
        for n, video in enumerate(videos, 1)
    }
    print(*write_tasks(task, parts, f"From {task.folder.name}, cut by video."), sep="\n")


if __name__ == "__main__":
    main()
