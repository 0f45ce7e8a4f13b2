"""The commands for stores and the bank."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import MEND, LogitbankError
from logitbank.pipeline.defaults import ScoreKind
from logitbank.stages.options import AsJson, BankFolder


def import_scores(
    task: Annotated[Path, Argument(help="A folder with a qa.csv.")],
    file: Annotated[
        Path,
        Argument(
            help="A table: image, question, and each answer's logit.", exists=True, dir_okay=False
        ),
    ],
    out: Annotated[Path, Option(help="The Zarr store to write.")],
    values: Annotated[
        ScoreKind | None,
        Option(help="What the numbers are.", show_default="logits, if they cannot be the other"),
    ] = None,
    bank: BankFolder = None,
) -> None:
    """Make a store from logits that were computed elsewhere. It can then be a task's teacher."""
    from logitbank.cache.bank import Bank
    from logitbank.cache.store import Store
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.scoring.tables import read_logits, write_logits

    Store.require_room(out)
    found = read_task(task, Bank(bank))
    write_logits(*read_logits(found, file), out, name=file.stem, kind=values)
    store, training = Store(out), [row for row in found.rows if row.split == "train"]
    size = f"{counted(len(store.labels), 'answer')} for {counted(len(store.keys), 'row')}"
    print(f"Wrote {out}, with {size}.")
    if answers := sorted({row.answer for row in training}.difference(store.labels)):
        count = counted(len(answers), "training answer")
        print(f"It has no column for {count}, such as {answers[0]!r}.")
    if others := sorted(set(store.labels).difference(row.answer for row in found.rows)):
        print(f"These columns were taken as answers of other tasks: {', '.join(others[:20])}.")
    if rows := len({row.key for row in training}.difference(store.keys)):
        print(f"It lacks {counted(rows, 'training row')}, and cannot teach until it has them all.")


def inspect(
    store: Annotated[Path, Argument(help="A Zarr store.")], as_json: AsJson = False
) -> None:
    """Say what made a store, how large it is, and how good a teacher it is."""
    from rich.filesize import decimal

    from logitbank.cache.software import in_words
    from logitbank.cache.store import Store
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.scoring.inspection import describe_store

    about = describe_store(Store(store))
    if as_json:
        print(json.dumps(asdict(about)))
        return
    teacher = about.teacher
    size = f"{counted(about.labels, 'answer')} for {counted(about.rows, 'row')}"
    lines: dict[str, object] = {
        "teacher": teacher["name"],
        **{
            name: teacher[name]
            for name in ("prompt", "precision", "image_tokens")
            if name in teacher
        },
        **about.shortlist,
        "fingerprint": about.fingerprint,
        "scored with": "; ".join(map(in_words, about.software)) or "not recorded",
        "size": f"{size}, {decimal(about.bytes)}",
        "accuracy": f"{about.accuracy:.3f}",
        "entropy": ", ".join(f"{share:.1%} of uniform ({k})" for k, share in about.entropy.items()),
        "favourites": ", ".join(f"{k} {share:.1%}" for k, share in about.favourites.items()),
    }
    if about.fault:
        lines["fault"] = f"it {about.fault}, so no student can learn from it"
    print("\n".join(f"{name:<12} {value}" for name, value in lines.items()))


def verify(
    path: Annotated[Path, Argument(help="A store, a features file, a trained model or a bank.")],
) -> None:
    """Exit with 0 only if every file is there and matches its checksum."""
    from logitbank.stages.bank.verification import problems

    if findings := [f"  {problem.finding}" for problem in problems(path)]:
        raise LogitbankError("\n".join([f"{path} is damaged. {MEND}", *findings]))
    print(f"{path} is whole.")


def gc(
    yes: Annotated[bool, Option("--yes", help="Free it. Without this, only list it.")] = False,
    forget: Annotated[
        list[Path] | None, Option(help="A project whose work need no longer be kept. Repeat it.")
    ] = None,
    bank: BankFolder = None,
) -> None:
    """Free what in the bank no stage of any of its projects uses."""
    from rich.filesize import decimal

    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.text import counted
    from logitbank.stages.bank.garbage import Garbage, projects_on
    from logitbank.stages.kinds import read_project
    from logitbank.stages.project.layout import PARAMS

    opened = read_project(bank=bank).bank if PARAMS.exists() else Bank(bank)
    if yes:
        opened.require_writable()
    projects, forgotten = projects_on(opened), {path.resolve() for path in forget or []}
    if unknown := sorted(forgotten.difference(projects)):
        raise BadParameter(f"{unknown[0]} is not one of the bank's projects.")
    projects = [root for root in projects if root not in forgotten]
    with opened.lease.freeing() if yes else nullcontext(opened.running()) as leased:
        garbage = Garbage(opened, projects, leased)
        print("Keeping what these projects use:")
        for root in projects:
            absent = " (not there now, so all that it ever used is kept; see --forget)"
            print(f"  {root}{'' if (root / PARAMS).exists() else absent}")
        print("Unused:")
        for kind, (count, size) in garbage.sizes().items():
            print(f"  {counted(count, kind.removesuffix('s'))}, {decimal(size)}")
        seconds, untimed = garbage.teacher_time()
        more = f", and {counted(untimed, 'score')} whose time is not known" if untimed else ""
        print(f"That is {seconds / 3600:,.2f} hours of teacher time{more}.")
        if yes:
            garbage.free()
            for root in forgotten:
                opened.register.remove(root)
    print("Freed." if yes else "This was a dry run. Add --yes to free them.")
