from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage


def train_grounding(
    context: Context,
    task: options.TaskOrStage = None,
    out: Annotated[Path | None, Option(help="The grounding model's folder.")] = None,
    model: Annotated[Path | None, Option(help="An adapter's folder, from `tune-lvlm`.")] = None,
    design: Annotated[
        defaults.Design,
        Option(help="cat-vil and gvle read the question alone, and take no --model."),
    ] = "aligned",
    encoder: Annotated[str, Option(help="Of the patches.")] = defaults.GROUNDING_ENCODER,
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
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.lvlm.cached_generator import CachedGenerator, as_tuned
    from logitbank.pipeline.lvlm.grounding.checkpoint import WITH_REPLIES, GroundingCheckpoint
    from logitbank.pipeline.lvlm.grounding.examples import Examples
    from logitbank.pipeline.lvlm.grounding.run import (
        Grounding,
        find_vit,
        require_boxes,
        training_order,
    )
    from logitbank.pipeline.lvlm.settings import GroundingSettings
    from logitbank.pipeline.teachers.encoder import EncoderSpec
    from logitbank.pipeline.vlm.adapter import Adapter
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
    rows = training_order(read_task(task, opened).split("train"))
    require_boxes(rows)
    patches, vit = EncoderSpec.find(encoder, grid, opened), find_vit(chosen.encoder, chosen, opened)
    generator = CachedGenerator(as_tuned(str(model), opened), opened) if model else None
    examples = Examples.of(rows, patches, opened).with_replies_of(generator)
    trained = Grounding(design, chosen, seed, examples, patches, vit).finished(opened)
    trained.publish(out, patches, Adapter(model) if model else None)
    print(f"Wrote {out}, from {sum(bool(row.box) for row in rows):,} boxes.")
