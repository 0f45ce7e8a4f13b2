"""How good each reading of a teacher's scores is, on the training rows of the project here.

Accuracy is over all rows. The negative log-likelihood (NLL) is over the rows whose true answer goes
with their question, as a reading that rules an answer out gives it next to no probability.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from scipy.special import log_softmax, softmax

from logitbank.cache.matrix import whole
from logitbank.cache.store import Store
from logitbank.pipeline.data.candidates import FEWEST_FRAMES, Candidates
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.rows import Row, grouped, in_fixed_order
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.targets import CachedTeacher, Reading, Targets
from logitbank.stages.project.params import load_yaml

TRANSFORMS = get_args(DistillSettings.model_fields["transform"].annotation)
UNSEEN_COUNT, TOPS = 0.01, (3, 10, 20)


def question_only(rows: Sequence[Row], answers: Sequence[str]) -> Targets:
    """The answers' counts in the other frames: for this question, or for all if it is rare."""
    asked, counts = grouped(rows, lambda row: row.question), []
    for row in rows:
        others = [other for other in asked[row.question] if other.image_key != row.image_key]
        if len({other.image_key for other in others}) < FEWEST_FRAMES:
            others = [other for other in rows if other.image_key != row.image_key]
        given = Counter(other.answer for other in others)
        counts.append([given[answer] + UNSEEN_COUNT for answer in answers])
    return Targets(answers, np.log(counts, dtype=np.float32))


def print_table(store: Store, rows: list[Row], spelled: dict[str, str]) -> None:
    answers = list(CachedTeacher(store, rows, spelled, DistillSettings()).targets.answers)
    allowed = Candidates(rows, answers).of(rows)
    truth = np.array([answers.index(row.answer) if row.answer in answers else -1 for row in rows])
    kept = np.flatnonzero((truth >= 0) & allowed[np.arange(len(rows)), truth])

    def line(name: str, targets: Targets, *more: str) -> None:
        loss = -log_softmax(whole(targets.logits), axis=1)[kept, truth[kept]].mean()
        print("", name, f"{targets.is_right(rows).mean():.3f}", f"{loss:.3f}", *more, "", sep=" | ")

    print(f"\n{store.path}: {len(rows):,} rows × {len(answers)} answers, NLL on {len(kept):,} rows")
    print(
        f"Chance among a question's answers: {(1 / allowed.sum(1))[kept].sum() / len(rows):.3f}\n"
    )
    print(" | Reading | Accuracy | NLL | Fitted temperature | \n |---|---:|---:|---:|")
    line("The question alone", question_only(rows, answers), "")
    transforms = TRANSFORMS if store.quantity == "loss" else TRANSFORMS[:1]
    for candidates, transform, calibrate in itertools.product(
        ("all", "question"), transforms, (False, True)
    ):
        settings = DistillSettings(candidates=candidates, transform=transform, calibrate=calibrate)
        teacher = CachedTeacher(store, rows, spelled, settings)
        name = f"{transform if store.quantity == 'loss' else 'logits'}, candidates: {candidates}"
        line(name, teacher.targets, f"{teacher.reading.temperature:g}" if calibrate else "")


def print_shortlists(store: Store, rows: list[Row], spelled: dict[str, str]) -> None:
    """What `top` does to each transform, from a store that has every cell."""
    labels, tokens = list(spelled.values()), np.float32([store.tokens[s] for s in spelled.values()])
    loss = store.read([row.key for row in rows], labels, "loss")

    def taught(transform: str, top: int) -> Targets:
        kept = np.where(loss <= np.sort(loss)[:, top - 1 : top], loss, np.inf)
        reading = Reading.fit(
            rows, kept, list(spelled), DistillSettings(transform=transform), tokens
        )
        return Targets(list(spelled), reading.logits(rows, kept))

    tops = [top for top in TOPS if top < len(labels)] + [len(labels)]
    print("\nAccuracy, and in brackets the share of the target's probability that has moved\n")
    print("| Transform", *(f"Top {top}" for top in tops), "", sep=" | ")
    for transform in TRANSFORMS:
        found = [taught(transform, top) for top in tops]
        chances = [softmax(targets.logits / DistillSettings().temperature, 1) for targets in found]
        moved = [np.abs(shortlisted - chances[-1]).sum(1).mean() / 2 for shortlisted in chances]
        cells = (
            f"{t.is_right(rows).mean():.3f} ({m:.0%})" for t, m in zip(found, moved, strict=True)
        )
        print(f"| `{transform}`", *cells, "", sep=" | ")


def main() -> None:
    spellings = load_yaml(Path("params.yaml"))["teacher"].get("spellings") or {}
    answers: set[str] = set()
    for step in sorted(Path("work").glob("step-*"), key=lambda path: int(path.name[5:])):
        answers |= set(Prepared(step).answer_counts())
        spelled = {answer: spellings.get(answer, answer) for answer in sorted(answers)}
        for path in sorted(step.glob("train/vlm/scores*.zarr")):
            store, rows = Store(path), in_fixed_order(Prepared(step).rows("train"))
            print_table(store, rows, spelled)
            if store.tokens and not store.shortlist:
                print_shortlists(store, rows, spelled)


if __name__ == "__main__":
    main()
