"""What a student says to one question about one image."""

from collections.abc import Mapping


class Answer(dict[str, float]):
    """Each answer's probability, the likeliest first. It is empty if the student abstains."""

    def __init__(self, probabilities: Mapping[str, float], abstained: str = "") -> None:
        # Kept even with an abstention, although they then mean little.
        self.probabilities = dict(sorted(dict(probabilities).items(), key=lambda item: -item[1]))
        self.abstained = abstained  # the reason, or empty
        super().__init__({} if abstained else self.probabilities)

    @property
    def answer(self) -> str | None:
        return next(iter(self), None)

    @property
    def record(self) -> dict[str, object]:
        """It as a JSON object."""
        reason = self.abstained or None
        return {"answer": self.answer, "abstained": reason, "probabilities": self.probabilities}

    def __repr__(self) -> str:
        return f"<no answer: {self.abstained}>" if self.abstained else super().__repr__()
