"""Using a trained student."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, overload

from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import question_key
from logitbank.cache.values import Values
from logitbank.pipeline.api.rows import require_rows
from logitbank.pipeline.data.images.stills import as_shown, open_image
from logitbank.pipeline.data.rows import Row, pieces, tidy
from logitbank.pipeline.data.scores import YES, label_scores, measures_on
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.portable.answer import Answer
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.students.checkpoint import Checkpoint, Code
from logitbank.pipeline.teachers.encoders import Encoder, TextEncoder, TextEncoderSpec
from logitbank.pipeline.teachers.own_encoder import encoder_of

if TYPE_CHECKING:
    import pandas as pd

    from logitbank.pipeline.export.check import Checked
    from logitbank.pipeline.students.asked import Asked
    from logitbank.pipeline.students.attention import Look

Picture = Path | str | Image.Image
PAIRS_AT_ONCE = 32


class Model:
    """A student and its frozen encoders, from a checkpoint folder."""

    @borrowed_process()
    def __init__(
        self, folder: Path | str, code: Code | Sequence[Code] | None = None, *, abstain: bool = True
    ) -> None:
        """For a student or an encoder of your own, `code` names its file, which is then run.

        It is a list if there are both, and an encoder may be given as its `nn.Module`.
        Without `abstain`, it answers even images and questions unlike those that it has learnt.
        """
        from logitbank.pipeline.students.factory import load_student

        self.folder = Path(folder).expanduser().absolute()
        self._checkpoint = Checkpoint.with_code(self.folder, code)
        self._student, self._abstains = load_student(self._checkpoint), abstain
        self._scope = self._checkpoint.scope
        if abstain:
            self._checkpoint.warn_without_scope()

    def __repr__(self) -> str:
        return f"<Model {self.folder}: {counted(len(self._student.answers), 'answer')}>"

    @property
    def questions(self) -> list[str]:
        """The questions that it knows. After a task in free text, it answers similar ones too."""
        return list(self._scope.questions)

    @overload
    def ask(self, image: Picture, question: str) -> Answer: ...  # type: ignore[overload-overlap]

    @overload
    def ask(self, image: Picture | Sequence[Picture], question: Sequence[str]) -> list[Answer]: ...

    @borrowed_process()
    def ask(
        self, image: Picture | Sequence[Picture], question: str | Sequence[str]
    ) -> Answer | list[Answer]:
        """Each answer's probability, the likeliest first, or none if it abstains.

        Given a list, it returns a list. Two lists are paired in order.
        One image, or one question, goes with all of the other.
        """
        if isinstance(image, Picture) and isinstance(question, str):
            return self._answer([(image, question)])[0]
        if not (isinstance(image, Picture | Iterable) and isinstance(question, Iterable)):
            raise LogitbankError("Give an image and a question, or a list in place of either.")
        questions = [question] if isinstance(question, str) else list(question)
        images = [image] * len(questions) if isinstance(image, Picture) else list(image)
        if isinstance(question, str):
            questions *= len(images)
        if len(images) != len(questions):
            raise LogitbankError(
                f"The lists have {counted(len(images), 'image')} and "
                f"{counted(len(questions), 'question')}. Give as many of each, or one of either "
                "that is not in a list."
            )
        batches = pieces(zip(images, questions, strict=True), PAIRS_AT_ONCE)
        return [chances for pairs in batches for chances in self._answer(pairs)]

    @borrowed_process()
    def look(self, image: Picture, question: str) -> "Look":
        """Where the student looks to answer the question, as a map and as a box."""
        import torch

        from logitbank.pipeline.students.attention import Look

        opened = _opened(image)
        with torch.no_grad():
            attention = self._student.attention_for(self._asked([(opened, question)]))
        if attention is None:
            raise LogitbankError(
                f"{self.folder} cannot show where it looks. Only the pooling students can, and of "
                "`lmt-recall` only one whose steps were all trained by release 0.3.0 or later."
            )
        return Look.of(attention[0], opened)

    @borrowed_process()
    def predict(
        self, rows: Task | Sequence[Row], *, bank: Path | str | None = None
    ) -> "pd.DataFrame":
        """The table that `logitbank predict` writes. A whole task has its unlabelled frames too."""
        from logitbank.pipeline.scoring.predictions import rows_to_answer

        rows = rows_to_answer(rows, "all") if isinstance(rows, Task) else rows
        require_rows(rows)
        return self._table(rows, bank, self._abstains)

    @borrowed_process()
    def evaluate(self, rows: Sequence[Row], *, bank: Path | str | None = None) -> dict[str, float]:
        """The report's measures, with no abstention. An answer that it never met is wrong."""
        require_rows(rows)
        if unanswered := sum(not row.answer for row in rows):
            raise LogitbankError(
                f"{unanswered:,} of the rows have no true answer, and so cannot be marked. "
                "Leave them out, or use `predict`."
            )
        table = self._table(rows, bank, abstain=False)
        of_yes = list(table.get(f"p({YES})", [0] * len(rows)))
        return measures_on(rows, list(table["prediction"])) | label_scores(rows, of_yes)

    @borrowed_process()
    def export(self, out: Path | str) -> "Checked":
        """Write the folder that `logitbank export` does, and return what its check found."""
        from logitbank.pipeline.export.folder import export

        return export(self._checkpoint, Path(out).expanduser())

    def _table(self, rows: Sequence[Row], bank: Path | str | None, abstain: bool) -> "pd.DataFrame":
        from logitbank.pipeline.scoring.predictions import bank_for_predicting, predict

        with bank_for_predicting(bank) as opened:
            return predict(self._checkpoint, self._student, rows, opened, abstain=abstain)

    def _answer(self, pairs: Sequence[tuple[Picture, str]]) -> list[Answer]:
        import torch

        with torch.no_grad():
            asked = self._asked(pairs)
            logits = self._student.logits_for(asked).cpu().numpy()
        means = asked.of_rows(asked.frame_patches.mean(1)).cpu().numpy()
        names = self._student.answers
        return self._scope.answers(names, logits, means, asked.questions, self._abstains)

    def _asked(self, pairs: Sequence[tuple[Picture, str]]) -> "Asked":
        from logitbank.pipeline.runtime.device import send
        from logitbank.pipeline.students.asked import Asked
        from logitbank.pipeline.students.questions import with_features

        if not all(isinstance(question, str) and question.strip() for _, question in pairs):
            raise LogitbankError("The question is empty, or is not text.")
        # An image that is asked several questions is encoded once.
        names = [str(image) if isinstance(image, Path | str) else id(image) for image, _ in pairs]
        images = {name: image for name, (image, _) in zip(names, pairs, strict=True)}
        patches = self._encoder.encode([_opened(image) for image in images.values()])
        frames = send([list(images).index(name) for name in names], patches.device)
        texts = [tidy(question) for _, question in pairs]
        if self._abstains:
            texts = list(map(self._scope.wording, texts))
        questions = with_features(texts, self._question_features(texts), patches.device)
        return Asked(patches, questions, frames)

    def _question_features(self, texts: Sequence[str]) -> dict[str, Values]:
        if not self._text_encoder:
            return {}
        features = self._text_encoder.encode(texts).cpu().numpy()
        return dict(zip(map(question_key, texts), features, strict=True))

    @cached_property
    def _encoder(self) -> Encoder:
        if not (spec := encoder_of(self._checkpoint)):
            raise LogitbankError(
                f"{self.folder} was trained on imported features, so it cannot see an image."
            )
        return spec.load()

    @cached_property
    def _text_encoder(self) -> TextEncoder | None:
        folder, encoder = self._checkpoint.folder, self._checkpoint.text_encoder
        return TextEncoderSpec.saved_with(folder, encoder).load() if encoder else None


def _opened(image: Picture) -> Image.Image:
    if not isinstance(image, Picture):
        raise LogitbankError(
            f"An image must be a path or a PIL image, and this is a {type(image).__name__}. "
            "For an array, use `PIL.Image.fromarray`."
        )
    return as_shown(image) if isinstance(image, Image.Image) else open_image(Path(image))
