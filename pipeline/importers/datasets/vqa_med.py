"""VQA-Med 2019, whose four categories of question become the rows' types."""

import re
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.tables.cells import ALSO_ACCEPTED, TYPE, splits_in
from logitbank.pipeline.data.text import read_fields
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import by_name, find, find_images, find_some

CATEGORY_FILES, WHOLE_FILES = "C[1234]_*_*.txt", "All_QA_Pairs_*.txt"
TEST_FILE = "*Test_Questions_w_Ref_Answers.txt"
# In a test answer, the part that may be left out.
OPTIONAL_PART = re.compile(r"\([^()]*\)")


def read(root: Path) -> Source:
    find_some(root, CATEGORY_FILES, WHOLE_FILES, TEST_FILE)
    by_category = find(root, CATEGORY_FILES)
    whole = [] if by_category else find(root, WHOLE_FILES)
    pairs: dict[tuple[str, str], list[Pair]] = {}
    for file in whole or by_category:
        if len(splits := splits_in(file.stem)) != 1:
            raise LogitbankError(f"The name of {file} must end in _train or _val, as published.")
        (split,) = splits
        category = "" if whole else file.stem.split("_")[1].lower()
        for name, question, answer in read_fields(file, 3):
            pair = Pair(question, answer, columns={TYPE: category})
            pairs.setdefault((split, name), []).append(pair)
    for file in find(root, TEST_FILE):
        for name, category, question, answers in read_fields(file, 4):
            first, *others = _accepted(answers)
            columns = {TYPE: category, ALSO_ACCEPTED: "#".join(others)}
            pairs.setdefault(("test", name), []).append(Pair(question, first, columns=columns))

    images = by_name(find_images(root))
    frames = [
        Frame(name, own, split, name, images.get(name))
        for (split, name), own in sorted(pairs.items())
    ]
    notes = ["Only test rows have a type, as no files by category were found."] if whole else []
    return Source(frames, list(images.values()), notes, image_path="{}.jpg".format)


def _accepted(answers: str) -> list[str]:
    listed = answers.split("#")
    shorter = [tidy(OPTIONAL_PART.sub("", answer)) for answer in listed]
    return list(dict.fromkeys(filter(None, [*listed, *shorter])))
