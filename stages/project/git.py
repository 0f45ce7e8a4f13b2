"""Keeping patients' data out of a project's Git repository, and finding it there.

Data can have any name, so a project's .gitignore ignores everything and then lists what Git takes.
"""

import logging
import os
import re
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path

from logitbank.cache.files import write_bytes
from logitbank.pipeline.data.task import TABLES, UNLABELLED_TABLE

EVERY_TABLE = (*TABLES, UNLABELLED_TABLE)
BEGIN = "# Written by logitbank: Git ignores everything but what is listed here."
END = "# End of logitbank's lines. Yours go below, where `!/FILE` lets Git take a file."
# Git looks for code and DVC's files in every folder but these.
SKIPPED_FOLDERS = (".*/", "site-packages/", "/work/")
TAKEN = (
    *("/.dvc/", "/.dvc/config", "/.github/", ".dvcignore", ".gitattributes", ".gitignore"),
    *("*.dvc", "*.lock", "/frozen.json", "/stopped.json", "/retirements.json"),
    *("*.py", "*.R", "*.sh", "Dockerfile", "Makefile"),
    *("/LICENSE", "/README.md", "/requirements.txt"),
    # Annotations are saved as YAML too, so settings are known by their name or their place.
    *("dvc.yaml", "params.yaml", "pyproject.toml", "/environment.yml", "/.github/**/*.y*ml"),
    # What the user's code loads, as a queued experiment has only what is in Git.
    *(
        f"/{folder}/*.{suffix}"
        for folder in ("teachers", "students", "methods", "encoders")
        for suffix in ("safetensors", "pt", "pth", "onnx", "toml", "yaml", "yml")
    ),
)
NAMES_SHOWN = 5
log = logging.getLogger(__name__)


def write_ignore_file(root: Path, outputs: Iterable[str]) -> None:
    """Let Git take only `TAKEN` and these outputs, which are patterns from the project's folder.

    Our lines go first, because a later line overrules an earlier one, and the user's should win.
    """
    file = root / ".gitignore"
    before = file.read_text("utf-8-sig", "surrogateescape") if file.exists() else ""
    users_lines = re.sub(rf"(?s){re.escape(BEGIN)}.*?{re.escape(END)}\n?", "", before)
    taken = [f"!{pattern}" for pattern in (*TAKEN, *(f"/{output}" for output in outputs))]
    after = "\n".join([BEGIN, "*", "!*/", *SKIPPED_FOLDERS, *taken, END, users_lines])
    if after != before:
        write_bytes(file, after.encode("utf-8", "surrogateescape"))
    if BEGIN not in before:
        _name_files_taken_earlier(root)


def _name_files_taken_earlier(root: Path) -> None:
    """Warn of ignored files that Git already has, as it goes on tracking them."""
    if tracked := _listed(root, "ls-files", "--cached", "--ignored", "--exclude-standard"):
        more = f" and {len(tracked) - NAMES_SHOWN:,} more" if len(tracked) > NAMES_SHOWN else ""
        log.warning(
            "Warning: Git already has files that it would now ignore: %s%s. If any holds patients' "
            "data, take it out of the index and the history.",
            ", ".join(tracked[:NAMES_SHOWN]),
            more,
        )


def would_take(file: Path) -> bool:
    """Whether the file lies in a Git repository that does not ignore it."""
    file = file.parent.resolve() / file.name
    folder = next(filter(Path.is_dir, file.parents))
    asked = subprocess.run(["git", "check-ignore", file], cwd=folder, capture_output=True)
    # It gives 0 for an ignored file, and 128 outside a repository.
    return asked.returncode == 1


def files_of_task(
    homes: Iterable[str], folders: Collection[str], images: Iterable[str]
) -> set[str]:
    """The paths that a task's files have had in Git, wherever it and the project have been."""
    files = [Path(folder, name) for name in (*images, *EVERY_TABLE) for folder in folders]
    return {place.as_posix() for home in homes for f in files for place in _inside(Path(home), f)}


def paths_ever_added() -> set[str]:
    """The paths in the index, or in any commit that Git can still reach."""
    history = "log", "--all", "--reflog", "--name-only", "--no-renames", "--format=", "-m"
    return {*_listed(Path(), "ls-files"), *_listed(Path(), *history)}


def _listed(folder: Path, *command: str) -> list[str]:
    """The paths that a Git command prints."""
    output = subprocess.run(["git", *command, "-z"], cwd=folder, capture_output=True).stdout
    return [os.fsdecode(path) for path in output.split(b"\0") if path]


def _inside(root: Path, path: Path) -> list[Path]:
    """The path and what it links to, each from `root`, as far as they lie inside it."""
    places = dict.fromkeys([Path(os.path.normpath(path)), path.resolve()])
    return [place.relative_to(root) for place in places if place.is_relative_to(root)]
