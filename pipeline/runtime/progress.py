"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

LINE_EVERY_SECONDS = 30


@contextmanager
def progress(
    title: str, total: int, unit: str, state: Callable[[], str] | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done. `state` replaces the counts."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    # Bars from several workers would draw over each other, so they write lines.
    draws = console.is_terminal and multiprocessing.parent_process() is None
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
    )
    started = printed = time.monotonic()
    done = 0
    with Progress(*columns, console=console, disable=not draws) as bar:
        task = bar.add_task(title, total=total, status="starting")

        def advance(amount: int) -> None:
            nonlocal done, printed
            first, done, now = done == 0, done + amount, time.monotonic()
            rate = done / max(now - started, 1e-9)
            left = timedelta(seconds=round((total - done) / rate))
            status = f"{done:,}/{total:,} {unit}, {rate:,.1f} {unit}/s, {left} left"
            status = f"{state()}, {left} left" if state else status
            bar.update(task, completed=done, status=status)
            if bar.disable and (first or done == total or now - printed > LINE_EVERY_SECONDS):
                console.out(f"{title}: {status}", highlight=False)
                printed = now

        yield advance
