"""`predict`: a student's answers about a task, a video or a folder of images."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.portable.smoothing import PATIENCE
from logitbank.stages import options

if TYPE_CHECKING:
    from logitbank.pipeline.api.video import FrameAnswer

# The first column of a video's table.
TIME = "time"
UNKNOWN = "Warning: the student does not know %r. `logitbank questions %s` lists what it knows."
log = logging.getLogger(__name__)


def predict(
    checkpoint: Annotated[Path, Argument(help="The folder of a student.")],
    source: Annotated[
        Path,
        Argument(help="A task, or with --question, a video or a folder of images."),
    ],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    question: Annotated[
        list[str] | None, Option(help="A question to ask of every frame. Repeat it.")
    ] = None,
    every: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Between a video's frames.", show_default="every frame"),
    ] = None,
    smooth: Annotated[
        bool, Option("--smooth", help="Steady each prediction by the frames before it.")
    ] = False,
    patience: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="Smooth, and hold an answer for at most so long. An image counts as a second.",
            show_default=f"{PATIENCE:g}, with --smooth",
        ),
    ] = None,
    timeline: Annotated[
        Path | None,
        Option(help="The .png file for the frames' timeline.", show_default="OUT-timeline.png"),
    ] = None,
    abstain: options.Abstain = True,
    split: options.SplitName = "all",
    code: options.StudentCode = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Write a student's answers for a task's rows, or for every frame of a video or a folder."""
    from logitbank.pipeline.data.task import tables_in
    from logitbank.stages.project.by_hand import watching

    if question:
        if split != "all" or workers or scheduler or bank:
            raise BadParameter("--split, --workers, --scheduler and --bank are for a task's rows.")
        timeline = timeline or out.parent / f"{out.stem}-timeline.png"
        patience = PATIENCE if smooth and patience is None else patience
        return _of_frames(
            checkpoint, code, abstain, source, question, every, patience, out, timeline
        )
    if source.exists() and not tables_in(source):
        raise LogitbankError(
            f"{source} is not a task, as it has no qa.csv. For a video or a folder of images, say "
            "what to ask with --question."
        )
    if smooth or timeline or every is not None or patience is not None:
        raise BadParameter("--every, --smooth, --patience and --timeline go with --question.")
    given = {"checkpoint": checkpoint, "task": source, "split": split, "out": out, "bank": bank}
    with watching(given):
        _of_task(checkpoint, code, abstain, source, split, out, bank, workers or 1, scheduler)


def _of_task(
    checkpoint: Path,
    code: list[Path] | None,
    abstain: bool,
    task: Path,
    split: str,
    out: Path,
    bank: Path | None,
    workers: int,
    scheduler: str | None,
) -> None:
    from logitbank.cache.files import write_bytes
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.report.table import csv_text
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.scoring import predictions
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.students.factory import load_student

    _require_room(out)
    trained = Checkpoint.with_code(checkpoint, code)
    student = load_student(trained)
    if abstain:
        trained.warn_without_scope()
    with predictions.bank_for_predicting(bank) as opened, Workers(workers, scheduler) as pool:
        rows = predictions.rows_to_answer(read_task(task, opened, needs_answers=False), split)
        table = predictions.predict(trained, student, rows, opened, pool, abstain)
    write_bytes(out, csv_text(table).encode())
    log.info("Wrote %s, with %s.", out, counted(len(table), "row"))


def _of_frames(
    checkpoint: Path,
    code: list[Path] | None,
    abstain: bool,
    source: Path,
    asked: list[str],
    every: float | None,
    patience: float | None,
    out: Path,
    picture: Path,
) -> None:
    from logitbank.cache.files import publishing
    from logitbank.pipeline.api import Model, video
    from logitbank.pipeline.data.images.footage import Footage, writable
    from logitbank.pipeline.data.images.pictures import require_room_for_picture, save_picture
    from logitbank.pipeline.data.tables.formats import guarded
    from logitbank.pipeline.data.task import origin, tables_in
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.portable.scope import UNKNOWN_QUESTION
    from logitbank.pipeline.report.timeline import Timeline
    from logitbank.pipeline.scoring.predictions import COLUMNS
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.stages.project.by_hand import note_output, projects_near, require_unretired

    _require_room(out)
    require_room_for_picture(picture)
    if picture.resolve() == out.resolve():
        raise BadParameter("--out and --timeline name the same file.")
    questions, footage = video.distinct(asked), Footage(source, every)
    homes = projects_near([checkpoint, source, out])
    for task in filter(tables_in, footage.folders):
        require_unretired(task, "all", homes)
    answers = video.answers_about(footage, Model(checkpoint, code, abstain=abstain), questions)
    if patience is not None:
        answers = video.smoothed(answers, patience)
    known = Checkpoint(checkpoint).answers
    columns = [TIME] * footage.is_video + [*COLUMNS, *(f"p({answer})" for answer in known)]
    timeline = Timeline(str(writable(Path(source.resolve().name))), footage.is_video)
    reasons = {question: Counter[str]() for question in questions}
    with publishing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(columns)
        for said in _with_progress(answers, source.name, footage.count, questions[-1]):
            cells = _cells(said)
            table.writerow(guarded(cells.get(column, "")) for column in columns)
            timeline.add(said.question, said.prediction, said.place)
            counts = reasons[said.question]
            counts[said.answer.abstained] += 1
            # At once, as a long video would otherwise be run through for nothing.
            if said.answer.abstained == UNKNOWN_QUESTION and counts[UNKNOWN_QUESTION] == 1:
                log.warning(UNKNOWN, said.question, checkpoint)
        # The table may have been edited while the video ran.
        _require_room(out)
    origins = [origin(folder, "all") for folder in sorted(footage.folders)]
    note_output(out, origins, [source, checkpoint])
    save_picture(timeline.finish(), picture)
    note_output(picture, origins, [source, checkpoint])
    frames = counted(reasons[questions[0]].total(), "frame")
    log.info("Wrote %s, with the answers about %s, and drew %s.", out, frames, picture)
    for question, counts in reasons.items():
        for reason in filter(None, counts):
            log.info("%s No answer on %s of them: %s", question, f"{counts[reason]:,}", reason)


def _cells(said: "FrameAnswer") -> dict[str, object]:
    """Its line in the table, by column. The probabilities are the frame's own, never smoothed."""
    chances = {name: float(f"{p:.7g}") for name, p in said.answer.probabilities.items()}
    return {
        TIME: round(said.place, 3),
        "image": said.image,
        "question": said.question,
        "prediction": said.prediction or "",
        "probability": chances.get(said.prediction or next(iter(chances), ""), ""),
        "abstained": said.answer.abstained,
        **{f"p({name})": chance for name, chance in chances.items()},
    }


def _with_progress(
    answers: Iterator["FrameAnswer"], title: str, frames: int, last_question: str
) -> Iterator["FrameAnswer"]:
    """A video may have more `frames` than it states, or state none."""
    from logitbank.pipeline.runtime.progress import progress

    with progress(title, frames, "frames") as done:
        for said in answers:
            yield said
            if frames and said.question == last_question:
                frames -= 1
                done(1)


def _require_room(out: Path) -> None:
    from logitbank.cache.files import require_replaceable
    from logitbank.pipeline.scoring.predictions import are_prediction_columns

    header: list[str] = []
    if out.is_file():
        with suppress(UnicodeError, csv.Error), out.open(encoding="utf-8", newline="") as file:
            header = next(csv.reader(file), [])
    is_ours = are_prediction_columns(header[1:] if header[:1] == [TIME] else header)
    require_replaceable(out, "a table that `predict` wrote", is_ours)
    if out.is_dir():
        raise LogitbankError(f"{out} is a folder. Name a file, such as {out / 'answers.csv'}.")
