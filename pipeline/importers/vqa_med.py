"""VQA-Med 2019: the modality, plane and organ questions."""

from pathlib import Path

from logitbank.pipeline.data.text import read_fields
from logitbank.pipeline.importers.layout import by_name, find, find_images, find_some
from logitbank.pipeline.importers.source import Frame, Pair, Source

TEST_FILE = "*Test_Questions_w_Ref_Answers.txt"


def read(root: Path) -> Source:
    find_some(root, "C[123]_*.txt", "All_QA_Pairs_*.txt", TEST_FILE)
    # Abnormality questions are open-ended, but only the files by category tell them apart.
    by_category = find(root, "C[123]_*.txt")
    whole = [] if by_category else find(root, "All_QA_Pairs_*.txt")
    pairs: dict[tuple[str, str], list[Pair]] = {}
    for file in whole or by_category:
        split = "val" if file.stem.lower().endswith("val") else "train"
        for name, question, answer in read_fields(file, 3):
            pairs.setdefault((split, name), []).append(Pair(question, answer))
    several = 0
    for file in find(root, TEST_FILE):
        for name, category, question, answers in read_fields(file, 4):
            if whole or category != "abnormality":
                several += "#" in answers
                pairs.setdefault(("test", name), []).append(Pair(question, answers.split("#")[0]))

    images = by_name(find_images(root))
    frames = [
        Frame(name, own, split, name, images.get(name))
        for (split, name), own in sorted(pairs.items())
    ]
    fate = "kept, as no files by category were found" if whole else "left out"
    notes = [f"Abnormality questions are {fate}."]
    if several:
        notes.append(f"{several} test rows accept several answers, of which the first is kept.")
    return Source(frames, list(images.values()), notes)
