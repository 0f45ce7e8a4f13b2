"""Using a trained student."""

from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images import open_image
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoder import EncoderSpec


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
