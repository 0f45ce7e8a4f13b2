import json
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.stages.options import AsJson, BankFolder, Endpoint


def generate_qa(
    sources: Annotated[
        list[Path],
        Argument(help="Videos, tables of image and description, or folders of these.", exists=True),
    ],
    out: Annotated[Path, Option(help="The task's folder.")],
    model: Annotated[
        str, Option(help="A chat model's hub name or folder, or its name at --endpoint.")
    ],
    endpoint: Endpoint = None,
    labels: Annotated[Path | None, Option(help="The allowed answers, one a line.")] = None,
    examples: Annotated[
        Path | None, Option(help="A table of description, question and answer, to show the model.")
    ] = None,
    transcript: Annotated[
        Path | None, Option(help="SRT or WebVTT.", show_default="the one named like the video")
    ] = None,
    segment_seconds: Annotated[float, Option(min=1, help="The longest segment.")] = 20,
    frames_per_segment: Annotated[int, Option(min=1)] = 3,
    bank: BankFolder = None,
    as_json: AsJson = False,
) -> None:
    """Have a language model write a task, from described images or narrated video."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.text import read_labels
    from logitbank.pipeline.data.writing import require_unedited
    from logitbank.pipeline.generation import narration, pairs, passages
    from logitbank.pipeline.generation.generating import REJECTED, generate_task
    from logitbank.pipeline.generation.replies import find_client

    require_unedited(out)
    allowed, opened = read_labels(labels) if labels else [], Bank(bank)
    shown = pairs.read_examples(examples) if examples else pairs.EXAMPLES
    client = find_client(model, endpoint, opened)
    cutting = narration.Cutting(segment_seconds, frames_per_segment)
    with tempfile.TemporaryDirectory() as scratch:
        found = passages.gather(sources, transcript, cutting, Path(scratch))
        counts = generate_task(found, client, shown, allowed, out, opened)
    if as_json:
        print(json.dumps(counts))
        return
    print(
        f"Wrote {counts['rows']:,} model-labelled rows to {out}. Review them before use.",
        f"{counts['usable_replies']:,} of {counts['replies']:,} replies were usable.",
        *(
            f"Rejected, and kept in {REJECTED}: {n:,} × {why}"
            for why, n in counts["rejected"].items()
        ),
        sep="\n",
    )
