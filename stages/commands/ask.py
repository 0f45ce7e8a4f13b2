import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.stages.options import AsJson, StudentCode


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
        Path | None, Option(help="Where to draw the boxes.", show_default="IMAGE-box.png, here")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Then read more questions, one a line, until Ctrl-D.")
    ] = False,
    verbatim: Annotated[
        bool, Option("--verbatim", help="Ask without the short-answer prompt of the tuning.")
    ] = False,
    code: StudentCode = None,
    as_json: AsJson = False,
) -> None:
    """Ask about an image. A student gives probabilities, and a tuned model a reply and a box."""
    from logitbank.pipeline.api import Model
    from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
    from logitbank.pipeline.vlm.adapter import Adapter

    if GroundingCheckpoint.is_at(checkpoint):
        picture = picture or Path(f"{image.stem}-box.png")
    elif picture:
        raise BadParameter("Only a model from `train-grounding` has a box to draw.")
    if picture or Adapter.is_at(checkpoint):
        questions = chain(question, filter(str.strip, sys.stdin) if chat else ())
        return _converse(checkpoint, image, questions, picture, verbatim, as_json)
    if len(question) > 1 or chat or verbatim:
        raise BadParameter("A student takes one question, in quotes.")
    chances = Model(checkpoint, code).ask(image, question[0])
    if as_json:
        print(json.dumps({"answer": next(iter(chances)), "probabilities": chances}))
    else:
        print("\n".join(f"{chance:.3f}  {answer}" for answer, chance in [*chances.items()][:top]))


def _converse(
    folder: Path,
    image: Path,
    questions: Iterable[str],
    picture: Path | None,
    verbatim: bool,
    as_json: bool,
) -> None:
    from logitbank.pipeline.data.task import origin
    from logitbank.pipeline.lvlm import pictures
    from logitbank.pipeline.lvlm.chat import Chat
    from logitbank.stages.project.by_hand import note_output

    if picture:
        pictures.require_room(picture)
    chat, boxes = Chat(folder, image, verbatim), []
    for number, question in enumerate(questions, 1):
        said = chat.say(question)
        lines = [said.reply]
        if picture and said.box:
            boxes.append((said.box, pictures.PREDICTED, str(number)))
            pictures.save_picture(pictures.with_boxes(chat.image, boxes), picture)
            # Any folder above the image may be a task.
            note_output(picture, [origin(top, "all") for top in image.resolve().parents], [image])
            lines.append(f"  box {number} in {picture}: {', '.join(map(str, said.box))}")
        record = asdict(said) | {"picture": str(picture) if picture else None}
        print(json.dumps(record) if as_json else "\n".join(lines), flush=True)
