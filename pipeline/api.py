"""The Python API: cache a teacher, read its logits by row, and ask a student, without DVC."""

from collections.abc import Sequence
from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline import defaults
from logitbank.pipeline.data import task as tasks
from logitbank.pipeline.data.images import load_image, open_image
from logitbank.pipeline.data.leaks import require_no_leaks
from logitbank.pipeline.data.rows import Row, tidy
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.publishing import cache_scores
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec

__all__ = ["LogitbankError", "Model", "Row", "Store", "cache_llm", "load_image", "read_task"]


def read_task(folder: Path | str) -> tasks.Task:
    """A task whose rows and images are sound, and whose splits do not overlap unless declared."""
    task = tasks.read_task(folder)
    require_no_leaks([task])
    return task


@borrowed_process()
def cache_llm(
    rows: Sequence[Row],
    answers: Sequence[str],
    model: str | Path,
    out: str | Path,
    *,
    prompt: str = defaults.PROMPT,
    precision: str = "float32",
    bank: str | Path | None = None,
    workers: int = 1,
    scheduler: str | None = None,
) -> Store:
    """Score rows × answers with a VLM into the store `out`. Only cells new to the bank cost."""
    if not rows or not answers or len(set(answers)) < len(answers):
        raise LogitbankError("Give at least one row and one answer, and no answer twice.")
    opened = Bank(bank)
    spec = VlmSpec.find(str(model), prompt, precision, opened)
    with Workers(workers, scheduler) as pool:
        cache_scores(spec, rows, answers, Path(out), opened, pool)
    return Store(out)


class Model:
    """A student and its frozen encoder, from a checkpoint folder alone."""

    @borrowed_process()
    def __init__(self, folder: Path | str) -> None:
        from logitbank.pipeline.students.loading import load_student

        checkpoint = Checkpoint(folder)
        encoder = checkpoint.about["features"]["encoder"]
        if encoder["kind"] == defaults.IMPORTED:
            raise LogitbankError(
                f"{folder} was trained on imported features, so it cannot see an image."
            )
        self._encoder = EncoderSpec.saved_with(checkpoint.folder, encoder).load()
        self._student = load_student(checkpoint)

    @borrowed_process()
    def ask(self, image: Path | str, question: str) -> dict[str, float]:
        """Each answer's probability, the likeliest first."""
        import torch

        if not question.strip():
            raise LogitbankError("The question is empty.")
        patches = self._encoder.encode([open_image(Path(image))])
        with torch.no_grad():
            chances = self._student(patches, [tidy(question)])[0].softmax(0).tolist()
        ranked = sorted(zip(self._student.answers, chances, strict=True), key=lambda pair: -pair[1])
        return dict(ranked)
