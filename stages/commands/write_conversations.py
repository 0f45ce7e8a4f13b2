from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, BadParameter, Context, Option

from logitbank.pipeline.defaults import ConversationKind, ConversationLayout
from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage

Format = Annotated[ConversationLayout, Option("--format", help="The layout to write.")]


def write_conversations(
    context: Context,
    task: options.TaskOrStage = None,
    out: Annotated[Path | None, Option(help="The JSON file to write.")] = None,
    model: Annotated[
        str | None, Option(help="A chat model's hub name or folder, or its name at --endpoint.")
    ] = None,
    endpoint: options.Endpoint = None,
    send_images: Annotated[
        bool, Option("--send-images", help="Send the endpoint each image too.")
    ] = False,
    kind: Annotated[
        list[ConversationKind] | None, Option(help="Repeat it.", show_default="all")
    ] = None,
    split: options.SplitName = "all",
    layout: Format = "qwen-vl",
    bank: options.BankFolder = None,
) -> None:
    """Have a language model write conversations about a task's frames, from their labels."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.generation.replies import find_client
    from logitbank.pipeline.lvlm.conversations import files
    from logitbank.pipeline.lvlm.conversations.writing import write_about

    if not task:
        return run_stage(context)
    if not (out and model):
        raise BadParameter("Give --out and --model with a TASK.")
    require_images(task, "Conversations need them.")
    opened, kinds = Bank(bank), list(dict.fromkeys(kind or get_args(ConversationKind)))
    rows = read_task(task, opened).split(split)
    conversations = write_about(
        rows, kinds, find_client(model, endpoint, opened, send_images), opened
    )
    files.write_conversations(out, conversations, layout, None)
    print(
        f"Wrote {len(conversations):,} model-labelled conversations to {out}. "
        "Review them before use."
    )


def convert_conversations(
    source: Annotated[Path, Argument(help="A Qwen-VL or LLaVA JSON file.", dir_okay=False)],
    out: Annotated[Path, Option(help="The JSON file to write.")],
    layout: Format,
    images: options.ImageFolder = None,
    bank: options.BankFolder = None,
) -> None:
    """Check a file of conversations, and write it in Qwen-VL's layout or in LLaVA's."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.lvlm.conversations import files

    conversations = files.read_conversations(source, images, Bank(bank))
    files.write_conversations(out, conversations, layout, images)
    print(f"Wrote {len(conversations):,} conversations to {out}.")
