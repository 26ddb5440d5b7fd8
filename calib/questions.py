"""Question files: JSON Lines, a JSON list, or CSV. All of a file is checked before any model loads."""

import csv
import difflib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deixis.calib.hoiqa import HOIQA_FILES, hoiqa_items
from deixis.calib.items import Item, QuestionSet, find_file
from deixis.errors import InputError
from deixis.runtime.hands.keypoints import read_keypoints
from deixis.runtime.prompt import Question

MAX_BYTES = 1 << 28
_REQUIRED = ("video", "question", "answer")
_OPTIONAL = ("id", "task", "keypoints", "options")
_OPTION_COLUMN = re.compile(r"(?:option|choice)[ _-]?([a-z]|\d+)|([a-z])")
_LETTER = re.compile(r"[(\[]?([a-z])(?:[.):\]]\s*(.*))?", re.IGNORECASE | re.DOTALL)

Row = tuple[str, Any]
"""Where a row is, and its fields."""


def read_questions(path: str | Path, official: bool = False) -> QuestionSet:
    """A folder holds HOI-QA's test files. `official` asks and scores them as its authors' scripts do."""
    path = Path(path)
    files = [path / name for name in HOIQA_FILES if (path / name).is_file()] or [path]
    items = tuple(item for file in files for item in _read_file(file, official))
    if official and items[0].referral is None:
        raise InputError(f"--official is for HOI-QA's files, and {path} is not one. Leave it out.")
    return QuestionSet(path, items)


def _read_file(path: Path, official: bool) -> list[Item]:
    if not path.is_file():
        raise InputError(f"There is no question file {path}. `deixis synth` writes an example.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 256 MiB for a question file. Split it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or as CSV UTF-8.") from error
    items: dict[str, Item] = {}
    rows = {"{": _json_lines, "[": _json_list}.get(text.lstrip()[:1], _table)
    where = ""
    try:
        for where, fields in rows(text):  # noqa: B007
            number = str(len(items) + 1)
            for item in hoiqa_items(fields, path, official) or [_item(fields, path.parent, number)]:
                if items.setdefault(item.id, item) is not item:
                    raise InputError(f"The id {item.id!r} is used twice. Give each question its own.")
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
    except InputError as error:
        raise InputError(f"{path}{', ' * bool(where)}{where}: {error}") from error
    if not items:
        raise InputError(f"{path} holds no questions.")
    if len({item.referral is None for item in items.values()}) > 1:
        raise InputError(f"{path} mixes HOI-QA's rows with multiple choice. Give each its own file.")
    return list(items.values())


def _json_values(text: str, start: int, between: str) -> Iterator[Row]:
    """Each with its line. An object may span lines."""
    gap, decoder, line, counted = re.compile(between), json.JSONDecoder(), 1, 0
    while (start := gap.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        value, start = decoder.raw_decode(text, start)
        yield f"line {line}", value


def _json_lines(text: str) -> Iterator[Row]:
    return _json_values(text, 0, r"\s*")


def _json_list(text: str) -> Iterator[Row]:
    json.loads(text)
    return _json_values(text, text.index("[") + 1, r"[\s,\]]*")


def _table(text: str) -> Iterator[Row]:
    """The header is the first row that names the needed columns, with whichever delimiter gives them."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            names = ([cell.strip().lower() for cell in row] for row in reader)
            header = next((row for row in names if set(_REQUIRED) <= set(row)), None)
        except csv.Error:
            continue
        if header is not None:
            break
    else:
        raise InputError(
            f"It is not JSON, and no row names the columns {', '.join(_REQUIRED)}. See docs/parity.md."
        )
    line = reader.line_num + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row) and [cell.strip().lower() for cell in row] != header:
                yield f"line {line}", _Cells(header, row)
            line = reader.line_num + 1
    except csv.Error as error:
        yield f"line {line}", error


@dataclass(frozen=True)
class _Cells:
    header: list[str]
    row: list[str]

    def fields(self) -> dict[str, str]:
        if any(cell.strip() for cell in self.row[len(self.header) :]):
            raise InputError(
                "It has more cells than the header. Put text that holds the delimiter in quotes."
            )
        named = [name for name in self.header if name]
        if len(set(named)) < len(named):
            raise InputError("The header names a column twice. Rename one.")
        return dict(zip(self.header, self.row, strict=False))


def _item(raw: Any, folder: Path, number: str) -> Item:
    raw = raw.fields() if isinstance(raw, _Cells) else raw
    if not isinstance(raw, dict):
        raise InputError(f"This is not a question with {', '.join(_REQUIRED)} and options: {str(raw)[:80]}")
    fields = {key.strip().lower(): value for key, value in raw.items()}
    for key in fields.keys() - {*_REQUIRED, *_OPTIONAL}:
        meant = difflib.get_close_matches(key, {"keypoints", "task"} - fields.keys(), 1, 0.85)
        if meant:  # Ignoring it would change the result unseen.
            raise InputError(f"There is no field {key!r}. Name it {meant[0]!r}.")
    text = {name: _text(fields.get(name)) for name in (*_REQUIRED, "id", "task", "keypoints")}
    if missing := [name for name in _REQUIRED if not text[name]]:
        raise InputError(f"It has no {missing[0]}.")
    question = Question(text["question"], _options(fields))
    keypoints = find_file(folder, text["keypoints"]) if text["keypoints"] else None
    if keypoints is not None:
        read_keypoints(keypoints, None)
    video, answer = find_file(folder, text["video"]), _answer(text["answer"], question)
    return Item(text["id"] or number, video, keypoints, question, answer, text["task"].lower() or "all")


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"Text was expected in place of {str(value)[:80]}.")
    return "" if value is None else str(value).strip()


def _options(fields: dict[str, Any]) -> tuple[str, ...]:
    listed = fields.get("options")
    if isinstance(listed, str) and listed.strip().startswith("["):
        try:
            listed = json.loads(listed)
        except ValueError as error:
            raise InputError('Write options as ["a mug", "a pen"], or as: a mug | a pen') from error
    if isinstance(listed, str) and listed.strip():
        listed = listed.split("|")
    if not isinstance(listed, list):
        columns = listed if isinstance(listed, dict) else fields
        matches = (_OPTION_COLUMN.fullmatch(key.lower()) for key in columns)
        keyed = {
            (m[1] or m[2]).zfill(3): value for m, value in zip(matches, columns.values(), strict=True) if m
        }
        listed = [keyed[key] for key in sorted(keyed)]
    options = [_text(each) for each in listed]
    while options and not options[-1]:
        options.pop()
    if len(options) < 2:
        raise InputError("It needs two or more options: as a list, split by |, or in columns A, B, C.")
    labels = [_LETTER.fullmatch(each) for each in options]
    if all(m and m[2] and ord(m[1].upper()) - ord("A") == at for at, m in enumerate(labels)):
        return tuple(m[2] for m in labels if m)
    return tuple(options)


def _answer(text: str, question: Question) -> str:
    options = dict(zip(question.letters, question.options, strict=True))
    readings = {letter for letter, option in options.items() if option.casefold() == text.casefold()}
    if (match := _LETTER.fullmatch(text)) and (letter := match[1].upper()) in options:
        readings |= {letter} if not match[2] or match[2].casefold() == options[letter].casefold() else set()
    if len(readings) != 1:
        cause = f"could be {' or '.join(sorted(readings))}" if readings else "is no option's letter or text"
        raise InputError(f"The answer {text!r} {cause}. Write a letter in brackets, such as (A).")
    return readings.pop()
