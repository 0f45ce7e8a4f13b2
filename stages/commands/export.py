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
    from logitbank.pipeline.export import folder
    from logitbank.pipeline.students.checkpoint import Checkpoint

    student = Checkpoint.with_code(checkpoint.expanduser().absolute(), code)
    student.warn_without_scope()
    log.info("%s: %s", out, folder.export(student, out.expanduser()))
    log.info("Ask it with: python %s IMAGE QUESTION", shlex.quote(str(out / "run.py")))
