from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.stages import options


class Layout(StrEnum):
    qwen_vl = "qwen-vl"
    llava = "llava"


class Kind(StrEnum):
    conversation = "conversation"
    description = "detailed description"
    reasoning = "complex reasoning"


Format = Annotated[Layout, Option("--format", help="The layout to write.")]


def write_conversations(
    task: options.TaskOrStage = None,
    out: Annotated[Path | None, Option(help="The JSON file to write.")] = None,
    model: Annotated[
        str | None, Option(help="A chat model's hub name or folder, or its name at --endpoint.")
    ] = None,
    endpoint: options.Endpoint = None,
    send_images: Annotated[
        bool, Option("--send-images", help="Send the endpoint each image too.")
    ] = False,
    kind: Annotated[list[Kind] | None, Option(help="Repeat it.", show_default="all")] = None,
    split: options.SplitName = options.Split.all,
    layout: Format = Layout.qwen_vl,
    bank: options.BankFolder = None,
) -> None:
    """Have a language model write conversations about a task's frames, from their labels."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.generation.clients import find_client
    from logitbank.pipeline.lvlm.conversations import files
    from logitbank.pipeline.lvlm.conversations.writing import write_about
    from logitbank.stages.lvlm import running
    from logitbank.stages.lvlm.project import LvlmProject

    if not task:
        own = send_images or kind or (split, layout) != (options.Split.all, Layout.qwen_vl)
        options.refuse_without_task(out, model, endpoint, own)
        return running.write_conversations(LvlmProject.open(bank))
    if not (out and model):
        raise BadParameter("Give --out and --model with a TASK.")
    require_images(task, "Conversations need them.")
    opened, kinds = Bank(bank), [chosen.value for chosen in dict.fromkeys(kind or Kind)]
    rows = read_task(task, opened).split(split)
    talks = write_about(rows, kinds, find_client(model, endpoint, opened, send_images), opened)
    files.write_conversations(out, talks, layout, None)
    print(f"Wrote {len(talks):,} model-labelled conversations to {out}. Review them before use.")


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

    talks = files.read_conversations(source, images, Bank(bank))
    files.write_conversations(out, talks, layout, images)
    print(f"Wrote {len(talks):,} conversations to {out}.")
