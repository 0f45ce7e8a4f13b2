from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from logitbank.pipeline import defaults
from logitbank.stages import options


class Design(StrEnum):
    aligned = "aligned"
    unaligned = "unaligned"
    cat_vil = "cat-vil"
    gvle = "gvle"


def train_grounding(
    task: options.TaskOrStage = None,
    out: Annotated[Path | None, Option(help="The grounding model's folder.")] = None,
    model: Annotated[Path | None, Option(help="An adapter's folder, from `tune-lvlm`.")] = None,
    design: Annotated[
        Design, Option(help="cat-vil and gvle read the question alone, and take no --model.")
    ] = Design.aligned,
    encoder: Annotated[str, Option(help="Of the patches.")] = defaults.GROUNDING_ENCODER,
    grid: Annotated[int, Option(min=1, help="Patches along each side.")] = defaults.GROUNDING_GRID,
    epochs: options.Epochs = None,
    settings: options.SettingList = None,
    seed: options.Seed = 0,
    bank: options.BankFolder = None,
) -> None:
    """Train a model that puts a box to each answer, from a tuned model's cached replies."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.lvlm.cached_generator import CachedGenerator, as_tuned
    from logitbank.pipeline.lvlm.grounding import run
    from logitbank.pipeline.lvlm.settings import GroundingSettings
    from logitbank.pipeline.teachers.encoder import EncoderSpec
    from logitbank.pipeline.vlm.adapter import Adapter
    from logitbank.stages.lvlm import running
    from logitbank.stages.lvlm.project import LvlmProject
    from logitbank.stages.project.params import from_options

    if not task:
        usual = Design.aligned, defaults.GROUNDING_ENCODER, defaults.GROUNDING_GRID
        own = (design, encoder, grid) != usual
        options.refuse_without_task(out, model, epochs, settings, seed, own)
        return running.train_grounding(LvlmProject.open(bank))
    if not out or bool(model) != (design in run.WITH_REPLIES):
        raise BadParameter("Give --out, and either --model or the --design cat-vil or gvle.")
    if model and not Adapter.is_at(model):
        raise BadParameter(
            f"{model} is no adapter. An untuned one comes from `tune-lvlm --adapter none`."
        )
    run.require_grounding_or_nothing(out)
    require_images(task, "Grounding needs them.")
    chosen, opened = from_options(GroundingSettings, settings, epochs=epochs), Bank(bank)
    rows = run.training_order(read_task(task, opened).split("train"))
    run.require_boxes(rows)
    patches, vit = (
        EncoderSpec.find(encoder, grid, opened),
        run.find_vit(chosen.encoder, chosen, opened),
    )
    examples = run.Examples.of(rows, patches, opened)
    if model:
        replies = CachedGenerator(as_tuned(str(model), opened), opened).short_replies(rows)
        examples = examples.with_replies(replies)
    trained = run.Grounding(design.value, chosen, seed, examples, patches, vit)
    trained.finished(opened).publish(out, patches, Adapter(model) if model else None)
    print(f"Wrote {out}, from {sum(bool(row.box) for row in rows):,} boxes.")
