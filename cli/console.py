"""Results go to stdout; progress and notes go to stderr."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str = "", end: str = "\n") -> None:
    if os.environ.get("RANK", "0") == "0":  # Under `accelerate launch`, one process speaks for all.
        print(_plain(text), end=end, flush=True)


def tell(text: str) -> None:
    print(_plain(text), file=sys.stderr, flush=True)


def say_json(result: Any) -> None:
    from deixis.runtime.scores import without_nan

    say(json.dumps(without_nan(result), indent=2))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def say_next(*words: object) -> None:
    say(f"\nNext: {command(*words)}")


def command(*words: object) -> str:
    """A deixis command that is safe to paste into a shell."""
    return shlex.join(["deixis", *map(str, words)])


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and a line for each stage in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, seen = bar.add_task("", total=None), set[str]()

        def report(stage: str, done: int, total: int) -> None:
            if stage not in seen and not console.is_terminal:
                tell(f"{stage}...")
            seen.add(stage)
            bar.update(task, description=stage, completed=done, total=total)

        yield report


def _plain(text: str) -> str:
    """A file's name or a model's answer must not drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
