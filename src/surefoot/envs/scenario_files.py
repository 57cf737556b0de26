"""Reading a `scenarios` argument: a list of dicts, or a CSV or JSON Lines file of them."""

import csv
import datetime
import io
import json
import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import as_path
from surefoot.core.plain_data import PLAIN_DATA, NotPlainData, from_json, to_json

MOST_SCENARIOS = 1_000_000
MOST_BYTES = 1_000_000_000

LABEL_MARK = "#"  # A column whose name starts with it is only a label.
_LABEL_NAMES = ("name", "id", "label", "scenario", "date", "note")

_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, and .xls
_WHOLE = re.compile(r"[+-]?\d{1,100}", re.ASCII)
_WITH_POINT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DELIMITERS = ";\t,|"
_TOTALS = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)
_FLAGS = {"true": True, "false": False}

Row = dict[str, Any]
Cells = dict[int, str]  # of one column, by line, without the empty ones


class _Fault(ValueError):
    """What is wrong with a file, as a sentence."""


def may_be_label(column: str) -> bool:
    """Whether its name says that the environment need not read it, whatever it holds."""
    return column.startswith(LABEL_MARK) or column.lower() in _LABEL_NAMES


def read_scenarios(given: Any, name: str = "scenarios") -> list[Row]:
    """A dict of plain data for each scenario. `name` is the argument's."""
    if isinstance(given, str | os.PathLike):
        rows = _read_file(as_path(name, given))
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        rows = [_plain_copy(row, f"{name}[{i}]") for i, row in enumerate(given)]
    else:
        raise SettingError(
            f"{name} must be a list of dicts, or the path of a CSV or JSON Lines file, not "
            f"{reprlib.repr(given)}."
        )
    if not 0 < len(rows) <= MOST_SCENARIOS:
        raise SettingError(
            f"{name} must have from 1 to {MOST_SCENARIOS:,} scenarios, and has {len(rows):,}. A "
            "CSV file has the columns' names in its first row, and then a row for each scenario."
        )
    return rows


def _plain_copy(row: object, name: str) -> Row:
    if not (isinstance(row, Mapping) and all(isinstance(key, str) for key in row)):
        raise SettingError(
            f"{name} must be a dict with text for keys, not {reprlib.repr(row)}. Of a DataFrame, "
            'give to_dict("records").'
        )
    dated = {key: str(value) for key, value in row.items() if isinstance(value, datetime.date)}
    try:
        return dict(from_json(to_json({**row, **dated})))
    except NotPlainData as kind:
        raise SettingError(f"{name} cannot hold a {kind}. Give {PLAIN_DATA}.") from None


def _read_file(path: Path) -> list[Row]:
    try:
        text = _text_in(path)
        is_json = text.lstrip().startswith(("{", "["))
        return _json_rows(text) if is_json else _csv_rows(text)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (_Fault, csv.Error) as fault:
        raise FileError(f"Cannot read the scenarios in {path}. {fault}") from None


def _text_in(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise _Fault(f"It has over {MOST_BYTES:,} bytes. Split it.")
    if content.startswith(_WORKBOOK_STARTS):
        raise _Fault("It is a workbook or an archive. Save the sheet as CSV UTF-8.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise _Fault("Its text is not in UTF-8 or UTF-16. Save it as CSV UTF-8.") from None


def _json_rows(text: str) -> list[Row]:
    """One object after another, or one list of them."""
    decoder, blank, rows = json.JSONDecoder(), re.compile(r"\s*"), []
    position = len(text) - len(text.lstrip())
    while position < len(text):
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _Fault(f"It is not valid JSON: {error}.") from None
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise _Fault(
                    f'Each must be an object, as in {{"mass": 4}}, not {reprlib.repr(row)}.'
                )
            rows.append(row)
        position = blank.match(text, end).end()  # type: ignore[union-attr]
    return rows


def _csv_rows(text: str) -> list[Row]:
    lines = _filled_lines(text)
    if not lines:
        return []
    columns, (last_line, last_row) = _columns_in(lines), max(lines.items())
    if len(lines) > 2 and _TOTALS.fullmatch(last_row[0]):
        raise _Fault(f"Line {last_line} seems to sum up the others. Remove it, or rename it.")
    _replace_decimal_commas([cells for name, cells in columns.items() if not may_be_label(name)])
    rows: dict[int, Row] = {line: {} for line in list(lines)[1:]}
    for name, cells in columns.items():
        values = _values_of(name, cells)
        has_numbers = not all(isinstance(value, str) for value in values.values())
        for line, row in rows.items():
            if line in values:
                row[name] = values[line]
            elif has_numbers and not may_be_label(name):  # A default would pass for real data.
                raise _Fault(f"Line {line} has no value for {name!r}. Fill it in, or remove it.")
    return list(rows.values())


def _filled_lines(text: str) -> dict[int, list[str]]:
    """The cells of each row that has any, by the number of its line."""
    file = io.StringIO(text, newline=None)
    reader = csv.reader(file, delimiter=_delimiter_of(text), skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row) and not row[0].startswith("sep=")}


def _delimiter_of(text: str) -> str:
    """The commonest in the first line that has any. A single column may have decimal commas."""
    for line in text.splitlines():
        unquoted = re.sub(r'"[^"]*"', "", line).strip()
        delimiter = max(_DELIMITERS, key=unquoted.count)
        if delimiter in unquoted and not _WITH_COMMA.fullmatch(unquoted):
            return delimiter
    return ";"


def _columns_in(lines: dict[int, list[str]]) -> dict[str, Cells]:
    (_, names), *rows = lines.items()
    advice = "The first row must name every column, with no title above it."
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise _Fault(f"Two columns are named {repeated[0]!r}. {advice}")
    if numbers := [name for name in names if _WITH_POINT.fullmatch(name.replace(",", "."))]:
        raise _Fault(f"A column is named {numbers[0]}, which is a number. {advice}")
    columns: dict[str, Cells] = {name: {} for name in names if name}
    named = max(i for i, name in enumerate(names) if name) + 1
    for line, row in rows:
        if len(row) < named or any(row[len(names) :]):
            raise _Fault(
                f"Line {line} has {len(row)} cells, and the first row has {len(names)}. {advice} "
                "A cell with a comma in it needs quotes."
            )
        for name, cell in zip(names, row, strict=False):
            if cell and not name:
                raise _Fault(f"Line {line} has {cell!r} in a column with no name. {advice}")
            if cell:
                columns[name][line] = cell
    return columns


def _replace_decimal_commas(columns: list[Cells]) -> None:
    """A file has decimal points or decimal commas. 1,234 alone does not show which."""
    places = [(cells, line) for cells in columns for line in cells]
    commas = [(cells, line) for cells, line in places if _WITH_COMMA.fullmatch(cells[line])]
    if not commas:
        return
    has_points = any("." in cells[i] and _WITH_POINT.fullmatch(cells[i]) for cells, i in places)
    if has_points or all(_MAY_BE_THOUSANDS.fullmatch(cells[line]) for cells, line in commas):
        cells, line = commas[0]
        raise _Fault(
            f"Line {line} has {cells[line]}, whose comma may mark decimals or thousands. Write all "
            "numbers with a decimal point, and with no mark for thousands."
        )
    for cells, line in commas:
        cells[line] = cells[line].replace(",", ".")


def _values_of(name: str, cells: Cells) -> Mapping[int, Any]:
    """Numbers, flags and lists, or else text. Text among numbers is a mistake, such as N/A."""
    if name.startswith(LABEL_MARK):
        return cells
    values = {line: value_of_cell(cell) for line, cell in cells.items()}
    texts = [line for line, value in values.items() if isinstance(value, str)]
    if texts and len(texts) < len(values) and not may_be_label(name):
        raise _Fault(
            f"Line {texts[0]} has {cells[texts[0]]!r} in the column {name!r}, which otherwise has "
            f"numbers. Write a plain number. If they are labels, name it {LABEL_MARK}{name}."
        )
    if any(type(value) is float for value in values.values()):  # A spreadsheet saves 2.0 as 2.
        values = {i: float(value) if type(value) is int else value for i, value in values.items()}
    return cells if texts else values


def value_of_cell(cell: str) -> Any:
    """A number, a flag or a list as a person types it, or else the text itself."""
    number = cell.replace("\N{MINUS SIGN}", "-")
    if _WHOLE.fullmatch(number):
        return int(number)
    if _WITH_POINT.fullmatch(number):
        return float(number)
    if cell.startswith("["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    return _FLAGS.get(cell.lower(), cell)
