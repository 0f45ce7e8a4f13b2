from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage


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
    from logitbank.pipeline.lvlm.conversations.files import read_conversations
    from logitbank.pipeline.lvlm.settings import TuningSettings
    from logitbank.pipeline.lvlm.tuning.run import Tuning, in_split, tune_all
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.teachers.vlm import VlmSpec
    from logitbank.pipeline.vlm.adapter import Adapter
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
    used = in_split(given, rows, "train")
    base = VlmSpec.find(model, prompt, precision, opened).capped(image_tokens)
    with Workers(workers or 1, scheduler) as pool:
        (tuned,) = tune_all([Tuning(base, adapter, chosen, seed, training, used)], opened, pool)
    tuned.publish(out, base.files.pinned_name)
    print(f"Wrote {out}, from {len(training):,} rows and {len(used):,} conversations.")
    if held_out := len(given) - len(used):
        print(f"{held_out:,} conversations about validation or test images were left out.")
