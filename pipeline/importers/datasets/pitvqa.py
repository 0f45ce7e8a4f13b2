"""PitVQA: a text file of questions for each frame of 25 pituitary operations."""

from pathlib import Path

from logitbank.pipeline.data.text import read_fields
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import by_name, find_images, find_some, number_in

# The authors call them validation videos, and give their results on them.
TEST_VIDEOS = {2, 6, 12, 13, 24}
# The authors' loader skips these, and they are not among their 59 answers.
SKIPPED = {"no_visible_instrument", "no_secondary_instrument"}


def read(root: Path) -> Source:
    def frame_name(path: Path) -> str:
        return f"{path.parent.name}/{path.stem}"

    files = by_name(find_some(root, "QA/video_*/*.txt", "video_*/*.txt"), frame_name)
    images = by_name(find_images(root, "video_*/*"), frame_name)
    frames, skipped, blank = [], 0, []
    for name, file in files.items():
        video, listed = file.parent.name, list(read_fields(file, 2, may_be_empty=True))
        blank += [name for fields in listed if not all(fields)]
        listed = list(filter(all, listed))
        pairs = [Pair(question, answer) for question, answer in listed if answer not in SKIPPED]
        skipped += len(listed) - len(pairs)
        split = "test" if number_in(file.parent) in TEST_VIDEOS else "train"
        frames.append(Frame(name, pairs, split, f"pitvqa/{video}", images.get(name)))
    note = f"Left out, as published: {skipped:,} rows that answer {' or '.join(sorted(SKIPPED))}."
    notes = [note] if skipped else []
    left_out, path = {"rows with an empty question or answer": blank}, "images/{}.png".format
    return Source(frames, list(images.values()), notes, image_path=path, left_out=left_out)
