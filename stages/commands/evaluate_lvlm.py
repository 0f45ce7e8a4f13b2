import json
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage


def evaluate_lvlm(
    context: Context,
    task: options.TaskOrStage = None,
    model: Annotated[
        str | None, Option(help="A grounding model, an adapter, or any VLM's hub name or folder.")
    ] = None,
    split: options.SplitName = "test",
    labels: Annotated[
        Path | None,
        Option(help="The possible answers, one a line.", show_default="those it was trained on"),
    ] = None,
    judge: Annotated[str | None, Option(help="A chat model, to mark the replies.")] = None,
    endpoint: options.Endpoint = None,
    conversations: options.ConversationFiles = None,
    images: options.ImageFolder = None,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model's answers, boxes and replies on a task's test rows."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.rows import answer_name
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.data.text import read_labels
    from logitbank.pipeline.generation.replies import find_client
    from logitbank.pipeline.lvlm.conversations.files import read_conversations
    from logitbank.pipeline.lvlm.examining import Examination, in_words

    if not task:
        return run_stage(context)
    if not model:
        raise BadParameter("Give --model with a TASK.")
    if (endpoint or conversations) and not judge:
        raise BadParameter("--endpoint and --conversations are for a --judge.")
    require_images(task, "A VLM needs them.")
    opened = Bank(bank)
    judge_client = find_client(judge, endpoint, opened) if judge else None
    given = [t for file in conversations or [] for t in read_conversations(file, images, opened)]
    found = read_task(task, opened)
    listed = read_labels(labels, {row.answer for row in found.rows}) if labels else []
    known = sorted(set(map(answer_name, listed)))
    examination = Examination(model, found, split, opened)
    scores = examination.scores(known) | (
        examination.judged(judge_client, given) if judge_client else {}
    )
    print(json.dumps(scores) if as_json else "\n".join(in_words(scores)))
