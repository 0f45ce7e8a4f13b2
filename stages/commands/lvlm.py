"""The commands of Surgical-LVLM."""

import json
from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, BadParameter, Context, Option

from logitbank.pipeline import defaults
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
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.generation.client import find_client
    from logitbank.pipeline.lvlm.conversations import files
    from logitbank.pipeline.lvlm.conversations.writer import write_about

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
        f"Wrote {counted(len(conversations), 'model-labelled conversation')} to {out}. "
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
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.lvlm.conversations import files

    conversations = files.read_conversations(source, images, Bank(bank))
    files.write_conversations(out, conversations, layout, images)
    print(f"Wrote {counted(len(conversations), 'conversation')} to {out}.")


def tune_lvlm(
    context: Context,
    task: options.TaskOrStage = None,
    out: Annotated[Path | None, Option(help="The adapter's folder.")] = None,
    model: Annotated[str, Option(help="A hub name or a folder.")] = defaults.SMOLVLM,
    adapter: defaults.AdapterKind = "vp-lora",
    conversations: options.ConversationFiles = None,
    images: options.ImageFolder = None,
    epochs: options.Epochs = None,
    settings: options.SettingList = None,
    prompt: options.Prompt = defaults.PROMPT,
    precision: defaults.TuningPrecision = "float32",
    image_tokens: options.ImageTokens = None,
    seed: options.Seed = 0,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Tune an adapter on a task's training rows and on conversations. The VLM stays frozen."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.lvlm.conversations.files import read_conversations
    from logitbank.pipeline.lvlm.settings import TuningSettings
    from logitbank.pipeline.lvlm.tuning.run import Tuning, conversations_in, tune_all
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.teachers.vlm import VlmSpec
    from logitbank.pipeline.vlm.adapters.adapter import Adapter
    from logitbank.stages.project.params import from_options

    if not (task or conversations):
        return run_stage(context)
    if not out:
        raise BadParameter("Give --out, the adapter's folder.")
    Adapter.require_room(out)
    chosen, opened = from_options(TuningSettings, settings, epochs=epochs), Bank(bank)
    rows, training = [], []
    if task:
        require_images(task, "A VLM needs them.")
        found = read_task(task, opened)
        rows, training = found.rows, found.split("train")
    given = [t for file in conversations or [] for t in read_conversations(file, images, opened)]
    used = conversations_in(given, rows, "train")
    base = VlmSpec.find(model, prompt, precision, opened).capped(image_tokens)
    with Workers(workers or 1, scheduler) as pool:
        (tuned,) = tune_all([Tuning(base, adapter, chosen, seed, training, used)], opened, pool)
    tuned.publish(out, base.files.pinned_name)
    counts = counted(len(training), "row"), counted(len(used), "conversation")
    print(f"Wrote {out}, from {' and '.join(counts)}.")
    if held_out := len(given) - len(used):
        print(f"Left out {counted(held_out, 'conversation')} about validation or test images.")


def train_grounding(
    context: Context,
    task: options.TaskOrStage = None,
    out: Annotated[Path | None, Option(help="The grounding model's folder.")] = None,
    model: Annotated[Path | None, Option(help="An adapter's folder, from `tune-lvlm`.")] = None,
    design: Annotated[
        defaults.Design,
        Option(help="cat-vil and gvle read the question alone, and take no --model."),
    ] = "aligned",
    encoder: Annotated[str, Option(help="Of the patches.")] = defaults.ENCODER,
    grid: Annotated[int, Option(min=1, help="Patches along each side.")] = defaults.GROUNDING_GRID,
    epochs: options.Epochs = None,
    settings: options.SettingList = None,
    seed: options.Seed = 0,
    bank: options.BankFolder = None,
) -> None:
    """Train a model that puts a box to each answer, from a tuned model's cached replies."""
    if not task:
        return run_stage(context)
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.rows import in_fixed_order
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.lvlm.cached_generator import CachedGenerator, as_tuned
    from logitbank.pipeline.lvlm.grounding.checkpoint import WITH_REPLIES, GroundingCheckpoint
    from logitbank.pipeline.lvlm.grounding.examples import Examples
    from logitbank.pipeline.lvlm.grounding.run import Grounding, find_vit, require_boxes
    from logitbank.pipeline.lvlm.settings import GroundingSettings
    from logitbank.pipeline.teachers.encoders import EncoderSpec
    from logitbank.pipeline.vlm.adapters.adapter import Adapter
    from logitbank.stages.project.params import from_options

    if not out or bool(model) != (design in WITH_REPLIES):
        raise BadParameter("Give --out, and either --model or the --design cat-vil or gvle.")
    if model and not Adapter.is_at(model):
        raise BadParameter(
            f"{model} is no adapter. An untuned one comes from `tune-lvlm --adapter none`."
        )
    GroundingCheckpoint.require_room(out)
    require_images(task, "Grounding needs them.")
    chosen, opened = from_options(GroundingSettings, settings, epochs=epochs), Bank(bank)
    rows = in_fixed_order(read_task(task, opened).split("train"))
    require_boxes(rows)
    patches, vit = EncoderSpec.find(encoder, grid, opened), find_vit(chosen.encoder, chosen, opened)
    generator = CachedGenerator(as_tuned(str(model), opened), opened) if model else None
    examples = Examples.of(rows, patches, opened).with_replies_of(generator)
    trained = Grounding(design, chosen, seed, examples, patches, vit).finished(opened)
    trained.publish(out, patches, Adapter(model) if model else None)
    print(f"Wrote {out}, from {counted(sum(bool(row.box) for row in rows), 'box', 'boxes')}.")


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
    from logitbank.pipeline.generation.client import find_client
    from logitbank.pipeline.lvlm.conversations.files import read_conversations
    from logitbank.pipeline.lvlm.evaluation import Examination, in_words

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
