"""The command that writes a student as a folder that runs without logitbank."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.stages.options import StudentCode

log = logging.getLogger(__name__)


def export(
    checkpoint: Annotated[Path, Argument(help="The folder of a student.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    code: StudentCode = None,
) -> None:
    """Write a student and its encoders in ONNX, to run with onnxruntime, NumPy and Pillow alone."""
    from logitbank.pipeline.api import Model

    log.info("%s: %s", out, Model(checkpoint, code).export(out))
    log.info("Ask it with: python %s IMAGE QUESTION", shlex.quote(str(out / "run.py")))
