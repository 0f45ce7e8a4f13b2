import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.stages.options import AsJson


def ask(
    checkpoint: Annotated[Path, Argument(help="A trained student's folder.")],
    image: Path,
    question: str,
    top: Annotated[int, Option(min=1, help="How many answers to show.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Give a trained student's answer, with probabilities, for an image and a question."""
    from logitbank.pipeline.asking import Model

    chances = Model(checkpoint).ask(image, question)
    if as_json:
        print(json.dumps({"answer": next(iter(chances)), "probabilities": chances}))
    else:
        print("\n".join(f"{chance:.3f}  {answer}" for answer, chance in [*chances.items()][:top]))
