"""Errors that are shown to the user as a message, without a traceback."""

from pathlib import Path

MEND = (
    "Run the command that writes it again. In a frozen step, delete the file and run "
    "`dvc checkout --force`."
)


class LogitbankError(Exception):
    """Something that the user can put right. The message gives the cause and the remedy."""


class DamageError(LogitbankError):
    """A file of ours is missing, cut short or altered."""

    def __init__(self, path: Path, how: str = "does not match its checksum") -> None:
        super().__init__(path, how)
        self.finding = f"{path} {how}"

    def __str__(self) -> str:
        return f"{self.finding}. {MEND}"


class OwnCodeError(LogitbankError):
    """The user's own code raised an exception."""


class ReadOnlyError(LogitbankError):
    def __init__(self, part: Path) -> None:
        super().__init__(
            f"{part} is read-only, and lacks something that this needs. Make the bank writable, "
            "or copy it and name the copy in LOGITBANK_BANK."
        )


def require_format(path: Path, found: object, known: int) -> None:
    """Refuse data from a later release, which we would misread or, worse, 'mend'."""
    if isinstance(found, int) and found > known:
        raise LogitbankError(
            f"{path} has format version {found}, and this logitbank reads up to version {known}. "
            "Upgrade logitbank."
        )
