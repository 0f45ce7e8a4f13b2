"""The commands that use a trained model."""

import json
import logging
import sys
from collections.abc import Iterable
from dataclasses import asdict
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import LogitbankError
from logitbank.stages import options
from logitbank.stages.options import AsJson, StudentCode

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)


def ask(
    checkpoint: Annotated[
        Path, Argument(help="The folder of a student, an adapter or a grounding model.")
    ],
    image: Path,
    question: Annotated[
        list[str], Argument(help="For a tuned model, several make a conversation.")
    ],
    top: Annotated[int, Option(min=1, help="How many of a student's answers to show.")] = 5,
    picture: Annotated[
        Path | None,
        Option(
            help="A .png file, to draw where a student looked or a grounding model's boxes.",
            show_default="for a grounding model, IMAGE-box.png",
        ),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Then read more questions, one a line, until Ctrl-D.")
    ] = False,
    verbatim: Annotated[
        bool, Option("--verbatim", help="Ask without the short-answer prompt of the tuning.")
    ] = False,
    abstain: options.Abstain = True,
    code: StudentCode = None,
    as_json: AsJson = False,
) -> None:
    """Ask about an image. A student gives probabilities, and a tuned model a reply and a box."""
    from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
    from logitbank.pipeline.vlm.adapters.adapter import Adapter

    if GroundingCheckpoint.is_at(checkpoint):
        picture = picture or Path(f"{image.stem}-box.png")
    elif picture and Adapter.is_at(checkpoint):
        raise BadParameter("An adapter has no box to draw. A model from `train-grounding` has.")
    if GroundingCheckpoint.is_at(checkpoint) or Adapter.is_at(checkpoint):
        questions = chain(question, filter(str.strip, sys.stdin) if chat else ())
        return _converse(checkpoint, image, questions, picture, verbatim, as_json)
    if len(question) > 1 or chat or verbatim:
        raise BadParameter("A student takes one question, in quotes.")
    from logitbank.pipeline.api import Model
    from logitbank.pipeline.portable.scope import UNKNOWN_QUESTION

    model = Model(checkpoint, code, abstain=abstain)
    said = model.ask(image, question[0])
    record = said.record
    lines = [f"{chance:.3f}  {answer}" for answer, chance in [*said.items()][:top]]
    if said.abstained:
        lines.append(f"I don't know: {said.abstained}.")
    if said.abstained == UNKNOWN_QUESTION and model.questions:
        nearest = get_close_matches(question[0], model.questions, cutoff=0)
        lines += ["The nearest that it knows:", *(f"  {text}" for text in nearest)]
    if picture:
        look = model.look(image, question[0])
        _keep_picture(look.picture(), picture, image)
        record |= {"box": look.box, "picture": str(picture)}
        lines.append(f"It looked at the box in {picture}: {', '.join(map(str, look.box))}")
    print(json.dumps(record) if as_json else "\n".join(lines))


def _keep_picture(drawn: "Image", out: Path, source: Path) -> None:
    """Save a picture of the image `source`, and note it for `retire`."""
    from logitbank.pipeline.data.images.pictures import save_picture
    from logitbank.pipeline.data.task import origin
    from logitbank.stages.project.by_hand import note_output

    save_picture(drawn, out)
    # Any folder above the image may be a task.
    note_output(out, [origin(top, "all") for top in source.resolve().parents], [source])


def _converse(
    folder: Path,
    image: Path,
    questions: Iterable[str],
    picture: Path | None,
    verbatim: bool,
    as_json: bool,
) -> None:
    from logitbank.pipeline.data.images.pictures import (
        PREDICTED,
        require_room_for_picture,
        with_boxes,
    )
    from logitbank.pipeline.lvlm.chat import Chat

    if picture:
        require_room_for_picture(picture)
    chat, boxes = Chat(folder, image, verbatim), []
    for number, question in enumerate(questions, 1):
        said = chat.say(question)
        lines = [said.reply]
        if picture and said.box:
            boxes.append((said.box, PREDICTED, str(number)))
            _keep_picture(with_boxes(chat.image, boxes), picture, image)
            lines.append(f"  box {number} in {picture}: {', '.join(map(str, said.box))}")
        record = asdict(said) | {"picture": str(picture) if picture else None}
        print(json.dumps(record) if as_json else "\n".join(lines), flush=True)


def questions(checkpoint: Annotated[Path, Argument(help="The folder of a student.")]) -> None:
    """List the questions that a student knows."""
    from logitbank.pipeline.students.checkpoint import Checkpoint

    student = Checkpoint(checkpoint)
    student.warn_without_scope()
    for question in student.scope.questions:
        print(question)
    if student.scope.is_whole and student.scope.takes_free_text:
        log.info("It has learnt free text, and also answers other questions on the same subjects.")


def copy_student(
    checkpoint: Annotated[Path, Argument(help="The folder of a student.")],
    out: Annotated[Path, Option(help="The new folder to write.")],
) -> None:
    """Copy a student of any step with the experts that it needs, so that it can be moved alone."""
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.students.checkpoint import Checkpoint

    student = Checkpoint(checkpoint)
    if student.trained_images:
        images = counted(len(student.trained_images), "training image")
        raise LogitbankError(
            f"{checkpoint} keeps rows of {images}, which "
            "`retire` could not remove from a copy. Share a student of a method that keeps none."
        )
    student.save_whole(out)
    log.info("%s: a student that can be moved alone", out)
